// Takes a process group's call from torch's arguments to the HotPath, with no Python in between.
//
// Like the HotPath it refuses nothing: it declines what is unusual, and Runner.run then does the
// same in full.
#include "lock.h"
#include "plan.h"
#include "tensors.h"

namespace flagline {
namespace {

#define FLAGLINE_NAMES(X) X(asyncOp) X(timeout) X(reduceOp) X(rootRank) X(seconds) X(is_sparse)

struct {
#define FLAGLINE_DECLARE(name) PyObject* name;
  FLAGLINE_NAMES(FLAGLINE_DECLARE)
#undef FLAGLINE_DECLARE
} names;

// _native.pyi says what each is.
struct Shortcut {
  Ref path, limit, no_time, ops, sum, zero, questions, flags, backlog, sides;
  Lock cpu_turn, gpu_turn;
  u64 count = 0;
  bool was_refused = false;

  bool is_unobserved() const {
    for (Py_ssize_t i = 0; i < PyTuple_Size(questions); ++i) {
      if (!is_false(PyObject_CallNoArgs(PyTuple_GetItem(questions, i)))) return false;
    }
    for (Py_ssize_t i = 0; i + 1 < PyTuple_Size(flags); i += 2) {
      if (!is_false(PyObject_GetAttr(PyTuple_GetItem(flags, i), PyTuple_GetItem(flags, i + 1)))) {
        return false;
      }
    }
    return true;
  }

  bool has_no_timeout(PyObject* options) const {
    const Ref timeout(PyObject_GetAttr(options, names.timeout));
    return timeout && PyObject_RichCompareBool(timeout, no_time, Py_GT) == 0;
  }

  PyObject* op_of(PyObject* options) const {
    const Ref op(PyObject_GetAttr(options, names.reduceOp));
    const Py_hash_t hash = op ? PyObject_Hash(op) : -1;
    const Ref key(hash == -1 ? nullptr : PyLong_FromSsize_t(hash));
    return key ? PyDict_GetItemWithError(ops, key) : nullptr;
  }

  // torch refuses a sparse tensor with a C++ backtrace, which takes longer than its all-reduce. So
  // a group that has been refused once asks first, and other groups pay nothing.
  bool describe_dense(PyObject* tensor, Description& its) {
    if (was_refused && !is_false(PyObject_GetAttr(tensor, names.is_sparse))) return false;
    if (describe(tensor, its)) return true;
    if (PyErr_Occurred()) was_refused = true;
    return false;
  }

  static bool is_false(PyObject* owned) {
    const Ref value(owned);
    return value && PyObject_IsTrue(value) == 0;
  }
};

// torch passes ([tensor], options), (out, tensor, options) or (out, tensor, [], [], options).
bool find_tensors(PyObject* given, Ref& tensor, Ref& out) {
  const Py_ssize_t count = PyTuple_Size(given);
  PyObject* first = PyTuple_GetItem(given, 0);
  if (count == 2) {
    if (!PyList_CheckExact(first) || PyList_Size(first) != 1) return false;
    tensor = out = Ref::to(PyList_GetItem(first, 0));
    return true;
  }
  out = Ref::to(first);
  tensor = Ref::to(PyTuple_GetItem(given, 1));
  for (Py_ssize_t i = 2; i < count - 1; ++i) {
    if (PyObject_IsTrue(PyTuple_GetItem(given, i))) return false;
  }
  return true;
}

// `args` are the collective, whether it reduces, whether it has a root, and torch's arguments.
PyObject* shortcut_run(PyObject* object, PyObject* const* args, Py_ssize_t count) {
  if (!check_arity("run", count, 4)) return nullptr;
  Shortcut& self = Boxed<Shortcut>::of(object);
  const Py_ssize_t arity = PyTuple_Size(args[3]);
  if (arity < 2) return leave_to_python(Py_False);
  Ref tensor, out, async, root = self.zero, seconds;
  PyObject *options = PyTuple_GetItem(args[3], arity - 1), *op = self.sum;
  Description its;
  const bool usual =
      find_tensors(args[3], tensor, out) && self.is_unobserved() &&
      (async = Ref(PyObject_GetAttr(options, names.asyncOp))) && self.has_no_timeout(options) &&
      (args[1] != Py_True || (op = self.op_of(options))) &&
      (args[2] != Py_True || (root = Ref(PyObject_GetAttr(options, names.rootRank)))) &&
      (seconds = Ref(PyObject_GetAttr(self.limit, names.seconds))) &&
      self.describe_dense(tensor, its);
  if (!usual) return leave_to_python(Py_False);

  PyObject* call[] = {args[0], tensor, out, op, root, seconds, nullptr};
  if (its.is_on_gpu() && async == Py_True) {
    const Ref device(PyLong_FromLong(its.device));
    const Ref side = Ref::to(device ? PyDict_GetItemWithError(self.sides, device) : nullptr);
    if (!side || !(call[6] = PyTuple_GetItem(side, 1))) return leave_to_python(Py_False);
    const Ref end = self.gpu_turn.around(Ref(), [&] { return start_hot(self.path, call, 7); });
    if (!end || end == Py_None) return end ? Py_NewRef(Py_False) : nullptr;
    ++self.count;
    return PyTuple_Pack(4, call[2], call[1], PyTuple_GetItem(side, 0), static_cast<PyObject*>(end));
  }
  if (!its.is_on_gpu() && (async != Py_False || PyList_Size(self.backlog))) Py_RETURN_FALSE;
  const Lock& turn = its.is_on_gpu() ? self.gpu_turn : self.cpu_turn;
  Ref ran = turn.around(Ref(), [&] { return run_hot(self.path, call, 6); });
  if (ran != Py_True) return ran.release();
  ++self.count;
  if (its.is_on_gpu()) {
    const Ref stream = current_stream(its.device);
    if (!stream || !mark_in_use(out, stream) || (tensor != out && !mark_in_use(tensor, stream))) {
      return nullptr;
    }
  }
  Py_RETURN_NONE;
}

PyObject* shortcut_is_unobserved(PyObject* object, PyObject*) {
  return Boxed<Shortcut>::of(object).is_unobserved() ? Py_NewRef(Py_True)
                                                     : leave_to_python(Py_False);
}

PyObject* shortcut_count(PyObject* object, void*) {
  return PyLong_FromUnsignedLongLong(Boxed<Shortcut>::of(object).count);
}

PyObject* shortcut_new(PyTypeObject*, PyObject* args, PyObject*) {
  PyObject *path, *limit, *no_time, *ops, *sum, *questions, *flags, *backlog, *sides;
  Lock cpu_turn, gpu_turn;
  if (!PyArg_ParseTuple(args, "O!(OO)(O!O)(O!O!)(O&O!)(O&O!):Shortcut", hot_path_type(), &path,
                        &limit, &no_time, &PyDict_Type, &ops, &sum, &PyTuple_Type, &questions,
                        &PyTuple_Type, &flags, to_lock, &cpu_turn, &PyList_Type, &backlog, to_lock,
                        &gpu_turn, &PyDict_Type, &sides)) {
    return nullptr;
  }
  return Boxed<Shortcut>::make(Ref::to(path), Ref::to(limit), Ref::to(no_time), Ref::to(ops),
                               Ref::to(sum), Ref(PyLong_FromLong(0)), Ref::to(questions),
                               Ref::to(flags), Ref::to(backlog), Ref::to(sides), cpu_turn,
                               gpu_turn);
}

PyMethodDef methods[] = {
    fast_method("run", shortcut_run),
    {"is_unobserved", shortcut_is_unobserved, METH_NOARGS, nullptr},
    {},
};
PyGetSetDef attributes[] = {{"count", shortcut_count, nullptr, nullptr, nullptr}, {}};

}  // namespace

bool add_shortcut(PyObject* module) {
#define FLAGLINE_INTERN(name) \
  if (!(names.name = PyUnicode_InternFromString(#name))) return false;
  FLAGLINE_NAMES(FLAGLINE_INTERN)
#undef FLAGLINE_INTERN
  return Boxed<Shortcut>::add_to(module, "flagline.kernels.native._native.Shortcut", shortcut_new,
                                 methods, attributes);
}

}  // namespace flagline
