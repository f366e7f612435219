cmake_minimum_required(VERSION 3.20.6...3.28 FATAL_ERROR)
project(LungFusion)

# The project has no public address yet. Before a catalog submission, set these three to where
# README.md, Resources/LungFusion.png and docs/screenshots are hosted.
set(EXTENSION_HOMEPAGE "https://example.org/SlicerLungFusion")
set(EXTENSION_ICONURL "https://example.org/SlicerLungFusion/Resources/LungFusion.png")
set(EXTENSION_SCREENSHOTURLS "https://example.org/SlicerLungFusion/docs/screenshots/fusion.png https://example.org/SlicerLungFusion/docs/screenshots/registration.png https://example.org/SlicerLungFusion/docs/screenshots/series.png")
set(EXTENSION_CONTRIBUTORS "LungFusion developers")
set(EXTENSION_DESCRIPTION "Registration of breathing CT, shape alignment, deformation models and lobar function from V/Q SPECT. Research software.")
set(EXTENSION_DEPENDS "NA")
set(EXTENSION_LICENSE_FILE "${CMAKE_CURRENT_SOURCE_DIR}/LICENSE.txt")
set(EXTENSION_README_FILE "${CMAKE_CURRENT_SOURCE_DIR}/README.md")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(LungFusion)
add_subdirectory(PFOFRegistration)
add_subdirectory(ShapeSimilarity)
add_subdirectory(SDMTraining)

# The modules' help links to these pages.
install(DIRECTORY docs/ DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/LungFusionGuide COMPONENT Runtime)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
