# What PyQt5 and VTK load on a machine without a desktop.
SLICER_SYSTEM_PACKAGES=(libgl1 libglib2.0-0 libfontconfig1 libdbus-1-3 libxkbcommon0 libxrender1 fonts-dejavu-core)

# Installs the given Debian packages if any is missing. Does nothing on a system without dpkg.
install_system_packages() {
  if command -v dpkg >/dev/null && ! dpkg -s "$@" >/dev/null 2>&1; then
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
  fi
}
