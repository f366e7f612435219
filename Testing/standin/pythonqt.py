"""PyQt5 classes that follow PythonQt's rules, so that what would fail in Slicer fails here."""

import functools
import types

from PyQt5 import QtCore, QtGui, QtWidgets


def _wrap_property(name):
    def read(self):
        value = QtCore.QObject.property(self, name)
        return tuple(value) if isinstance(value, list) else value

    def write(self, value):
        if not QtCore.QObject.setProperty(self, name, value):
            raise AttributeError(f"Property {name} does not accept {value!r}")

    return property(read, write)


class Strict:
    """No keyword arguments, no new attributes, and signals by their full signature."""

    _signals = types.MappingProxyType({})  # signatures of a stand-in's own signals

    def __init__(self, *arguments):
        super().__init__(*arguments)

    def __setattr__(self, name, value):
        if not name.startswith("_") and not isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"{type(self).__name__} has no property {name}")
        super().__setattr__(name, value)

    def connect(self, signature, slot):
        assert not isinstance(slot, functools.partial)
        meta = self.metaObject()
        assert signature in self._signals or meta.indexOfSignal(signature) >= 0, signature
        signal = getattr(self, signature.partition("(")[0])
        signal.connect(lambda *values: slot(*values[: 0 if "()" in signature else None]))
        return True


@functools.cache
def make_strict(base):
    """Each Qt property becomes a value, as in PythonQt, where calling it is an error."""
    meta = base.staticMetaObject
    names = [meta.property(i).name() for i in range(meta.propertyCount())]
    virtual = {"sizeHint", "minimumSizeHint"} | ({"text"} if base is QtWidgets.QProgressBar else set())
    names = [name for name in names if name not in virtual]  # Qt itself calls these as methods
    if base is QtCore.QTimer:  # in PythonQt the static method hides the property
        names.remove("singleShot")
    return type(base.__name__, (Strict, base), {name: _wrap_property(name) for name in names})


def create_qt_module():
    def find(name):
        for package in (QtWidgets, QtGui, QtCore):
            member = getattr(package, name, None)
            if isinstance(member, type):
                return make_strict(member) if issubclass(member, QtCore.QObject) else member
        raise AttributeError(name)

    module = types.ModuleType("qt")
    module.__getattr__ = find
    return module
