// A Python lock, for calls that take turns with Python's own.
#pragma once

#include "boxed.h"

namespace flagline {

struct Lock {
  Ref acquire, release;

  // Gives what `call` does under the lock, or `raised` if the wait for the lock raises.
  template <class Result, class Call>
  Result around(Result raised, Call call) const {
    if (!Ref(PyObject_CallNoArgs(acquire))) return raised;
    Result result(call());
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(release));
    PyErr_Restore(type, value, traceback);
    return result;
  }
};

// A converter for PyArg_ParseTuple.
inline int to_lock(PyObject* object, void* out) {
  Lock& lock = *static_cast<Lock*>(out);
  return (lock.acquire = Ref(PyObject_GetAttrString(object, "acquire"))) &&
         (lock.release = Ref(PyObject_GetAttrString(object, "release")));
}

}  // namespace flagline
