// The Python interface, which _native.pyi describes.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <cstdint>
#include <cstring>
#include <new>

#include "collectives.h"

namespace flagline::cpu {
namespace {

const InstructionSet* chosen_set;

struct Channel {
  PyObject_HEAD
  Group group;
  const InstructionSet* instructions;
  u64 calls;  // the GIL guards these two
  bool busy;
};

// The arguments of run(), checked.
struct Request {
  Call call;
  u64 salt;
  bool two_shot;
  Buffers buffers;
  Kernel kernel;
};

template <class... Values>
bool refuse(const char* format, Values... values) {
  PyErr_Format(PyExc_ValueError, format, values...);
  return false;
}

template <class T>
bool parse_address(PyObject* object, const char* name, T** address) {
  *address = static_cast<T*>(PyLong_AsVoidPtr(object));
  if (PyErr_Occurred()) return false;
  if (*address && reinterpret_cast<uintptr_t>(*address) % alignof(T) == 0) return true;
  return refuse("%s address is %R; it must be a non-zero multiple of %zu", name, object,
                alignof(T));
}

bool parse_segments(PyObject* scratch, Group& group) {
  const Py_ssize_t size = PySequence_Size(scratch);
  if (size < 0) return false;
  if (size < 2 || size > kMaxRanks) {
    return refuse("scratch has %zd addresses; a channel joins 2 to %d ranks", size, kMaxRanks);
  }
  group.size = static_cast<int>(size);
  if (group.rank < 0 || group.rank >= group.size) {
    return refuse("rank is %d; it must be 0 to %d", group.rank, group.size - 1);
  }
  for (int r = 0; r < group.size; ++r) {
    PyObject* item = PySequence_GetItem(scratch, r);
    const bool parsed = item && parse_address(item, "a scratch", &group.segments[r]);
    Py_XDECREF(item);
    if (!parsed) return false;
  }
  return true;
}

PyObject* channel_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  static const char* names[] = {"rank", "scratch", "board", "timeout", "first_epoch", nullptr};
  int rank;
  PyObject *scratch, *failed, *gone, *report, *timeout;
  u64 epoch;
  Board board;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iO(OOO)OK:Channel", const_cast<char**>(names),
                                   &rank, &scratch, &failed, &gone, &report, &timeout, &epoch) ||
      !parse_address(failed, "the failed", &board.failed) ||
      !parse_address(gone, "the gone", &board.gone) ||
      !parse_address(report, "the report", &board.report)) {
    return nullptr;
  }
  const double seconds = PyFloat_AsDouble(timeout);
  if (PyErr_Occurred()) return nullptr;
  if (!(seconds > 0)) {
    return PyErr_Format(PyExc_ValueError, "timeout is %R; it must be above 0 seconds", timeout);
  }
  Group group = {rank, 0, {}, Status(board), seconds, epoch, false};
  if (!parse_segments(scratch, group)) return nullptr;
  group.crowded = outnumber_cores(group.size);

  auto* self = reinterpret_cast<Channel*>(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  new (&self->group) Group(group);
  self->instructions = chosen_set;
  return reinterpret_cast<PyObject*>(self);
}

bool check_all_reduce(const InstructionSet& instructions, Request& request) {
  const Call& call = request.call;
  request.kernel = instructions.find_kernel(call.dtype, call.op);
  if (!request.kernel) {
    return refuse("op %d is not defined for dtype %d", int(call.op), int(call.dtype));
  }
  const size_t item = item_bytes(call.dtype);
  if (call.item_bytes != item) {
    return refuse("item_bytes is %u; dtype %d has %zu", call.item_bytes, int(call.dtype), item);
  }
  if (call.count > PTRDIFF_MAX / sizeof(u64)) {
    return refuse("count is %llu; it must be below 2^60", call.count);
  }
  Buffers& buffers = request.buffers;
  buffers.bytes = call.count * item;
  const auto src = reinterpret_cast<uintptr_t>(buffers.src);
  const auto dst = reinterpret_cast<uintptr_t>(buffers.dst);
  if (buffers.bytes && !(src && dst)) {
    return refuse("src or dst is null, but count is %llu", call.count);
  }
  if (src != dst && (src < dst ? dst - src : src - dst) < buffers.bytes) {
    return refuse("src and dst overlap in part; they must be the same memory or apart");
  }
  return true;
}

bool parse_request(const Channel& channel, PyObject* const* args, Request& request) {
  char* packed;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(args[0], &packed, &length) < 0) return false;
  if (length != sizeof(Call)) {
    return refuse("call has %zd bytes; a packed Call has %zu", length, sizeof(Call));
  }
  std::memcpy(&request.call, packed, sizeof(Call));
  request.salt = PyLong_AsUnsignedLongLongMask(args[1]);
  if (request.salt == ~0ull && PyErr_Occurred()) return false;
  const int two_shot = PyObject_IsTrue(args[2]);
  if (two_shot < 0) return false;
  request.two_shot = two_shot;
  request.buffers.src = static_cast<const u8*>(PyLong_AsVoidPtr(args[3]));
  if (!request.buffers.src && PyErr_Occurred()) return false;
  request.buffers.dst = static_cast<u8*>(PyLong_AsVoidPtr(args[4]));
  if (!request.buffers.dst && PyErr_Occurred()) return false;

  switch (request.call.collective) {
    case Collective::kAllReduce: return check_all_reduce(*channel.instructions, request);
    case Collective::kBarrier: return true;
    default:
      return refuse("collective is %d; a channel runs all-reduce (0) and barrier (1)",
                    int(request.call.collective));
  }
}

bool dispatch(Exchange& exchange, const Request& request) {
  if (request.call.collective == Collective::kBarrier) return barrier(exchange);
  const auto all_reduce = request.two_shot ? all_reduce_two_shot : all_reduce_one_shot;
  return all_reduce(exchange, request.kernel, request.buffers);
}

// Takes the GIL back for long enough to run Python's signal handlers.
bool signal_raised(void* thread) {
  PyEval_RestoreThread(static_cast<PyThreadState*>(thread));
  const bool raised = PyErr_CheckSignals() < 0;
  PyEval_SaveThread();
  return raised;
}

PyObject* channel_run(PyObject* object, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "run() takes 5 arguments, not %zd", count);
  Channel& self = *reinterpret_cast<Channel*>(object);
  Request request = {};
  if (!parse_request(self, args, request)) return nullptr;
  const NumberedCall call = {++self.calls, request.call};
  const bool overlaps = self.busy;
  self.busy = true;

  PyThreadState* thread = PyEval_SaveThread();
  bool done = false;
  if (self.group.status.failed()) {
    give_up(self.group, call, 0, Fault::kNone);
  } else if (overlaps) {
    give_up(self.group, call, 0, Fault::kOverlap);
  } else {
    Exchange exchange(self.group, call, request.salt, {signal_raised, thread});
    done = dispatch(exchange, request);
  }
  if (!done && request.buffers.bytes && is_float(request.call.dtype)) {
    std::memset(request.buffers.dst, 0xFF, request.buffers.bytes);
  }
  PyEval_RestoreThread(thread);

  if (!overlaps) self.busy = false;
  return !done && PyErr_Occurred() ? nullptr : PyBool_FromLong(done);
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(chosen_set->name); }

PyObject* instruction_sets(PyObject*, PyObject*) {
  const int count = supported_instruction_sets();
  PyObject* names = PyList_New(count);
  for (int i = 0; names && i < count; ++i) {
    PyObject* name = PyUnicode_FromString(kInstructionSets[i].name);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* use_instruction_set(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  if (!text) return nullptr;
  for (int i = 0; i < supported_instruction_sets(); ++i) {
    if (std::strcmp(text, kInstructionSets[i].name) == 0) {
      chosen_set = &kInstructionSets[i];
      return Py_NewRef(Py_None);
    }
  }
  if (PyObject* names = instruction_sets(nullptr, nullptr)) {
    refuse("instruction set is %R; this CPU has %R", name, names);
    Py_DECREF(names);
  }
  return nullptr;
}

PyMethodDef channel_methods[] = {
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(channel_run)), METH_FASTCALL,
     "Run a packed Call; False if this rank gave up."},
    {},
};

PyType_Slot channel_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(channel_new)},
    {Py_tp_methods, channel_methods},
    {},
};

PyType_Spec channel_spec = {"flagline.kernels.cpu._native.Channel", sizeof(Channel), 0,
                            Py_TPFLAGS_DEFAULT, channel_slots};

PyMethodDef functions[] = {
    {"instruction_set", instruction_set, METH_NOARGS, "The vector instructions in use."},
    {"_instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"_use_instruction_set", use_instruction_set, METH_O, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "flagline.kernels.cpu._native",
                          "Collectives over host shared memory.", -1, functions,
                          nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace flagline::cpu

PyMODINIT_FUNC PyInit__native() {
  using namespace flagline::cpu;
  chosen_set = &kInstructionSets[supported_instruction_sets() - 1];
  PyObject* module = PyModule_Create(&definition);
  if (!module) return nullptr;
  PyObject* channel = PyType_FromSpec(&channel_spec);
  if (!channel || PyModule_AddObjectRef(module, "Channel", channel) < 0 ||
      PyModule_AddIntConstant(module, "SCRATCH_BYTES", kSegmentBytes) < 0) {
    Py_CLEAR(module);
  }
  Py_XDECREF(channel);
  return module;
}
