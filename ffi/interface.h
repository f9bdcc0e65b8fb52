// The version of the interface between the native libraries and Python.
#pragma once

namespace jaxfhe {

// Python refuses a library that reports another number, because calling one with the wrong
// arguments could crash the process or give wrong results. Raise this number, and
// `INTERFACE_VERSION` in jaxfhe/backends/library.py with it, whenever an exported function, a
// handler's operands or attributes, a shared struct or the layout of a prepared key changes.
constexpr int kInterfaceVersion = 3;

}  // namespace jaxfhe
