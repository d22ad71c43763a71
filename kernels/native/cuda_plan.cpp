// Launches a collective's kernels. Python chooses them, once for each range of lengths.
#include <cstring>

#include "grid.h"
#include "lock.h"
#include "plan.h"
#include "stream_order.h"

// The parameter's layout does not depend on the number of ranks.
#define FLAGLINE_RANKS kMaxRanks
#define __device__
#include "collectives/protocol/launch.cuh"

namespace flagline::gpu {
namespace {

constexpr u64 kMostBytes = u64{1} << 59;  // so that no sum below overflows
enum Reached : unsigned { kSource = 1, kDestination = 2 };  // as in program.py

// cuda_plan.py's Band, which says what each field means.
struct Band {
  u64 least, most;
  int whole_words;
  Spread spread;
  DirectLaunch parameter;
  Handle kernel, direct_kernel;
  unsigned reached;
  u64 arena_bytes, ungated_blocks;

  bool covers(u64 bytes) const {
    return least <= bytes && bytes <= most && whole_words == (bytes % 4 == 0);
  }

  // Each rank chooses alone: the zero-copy kernel finds out what its peers chose.
  Handle kernel_for(const Job& job) const {
    const auto base = reinterpret_cast<uintptr_t>(parameter.arenas[parameter.launch.rank]);
    const auto shared = [&](Reached side, const u8* data) {
      return !(reached & side) || reinterpret_cast<uintptr_t>(data) - base < arena_bytes;
    };
    const bool direct =
        direct_kernel && shared(kSource, job.source) && shared(kDestination, job.destination);
    return direct ? direct_kernel : kernel;
  }
};

class CudaPlan final : public Plan {
 public:
  struct Setup {
    Ref order;
    Lock lock;
    const u64* failed;
    Launch gate_parameter;
    Handle gate;
    int early;
  };

  explicit CudaPlan(Setup setup) : setup_(std::move(setup)) {}

  std::vector<Band> bands;  // the GIL guards them

  const Band* find(u64 bytes) const {
    for (const Band& band : bands) {
      if (band.covers(bytes)) return &band;
    }
    return nullptr;
  }

  Ran run(const Job& job) override {
    return in_turn(job, [&](Band& band, Handle stream) { return queue(band, job, stream); });
  }

  Ran start(const Job& job, Handle side, Ref& event) override {
    event = Ref(new_event(setup_.order));
    if (!event) return Ran::kRaised;
    Handle& end = Boxed<Event>::of(event).handle;
    return in_turn(job, [&](Band& band, Handle origin) {
      Refusal refusal = order().chain(origin, side);
      if (!refusal) refusal = queue(band, job, side);
      return refusal ? refusal : order().record(end, side);
    });
  }

 private:
  StreamOrder& order() const { return Boxed<StreamOrder>::of(setup_.order); }

  template <class Steps>
  Ran in_turn(const Job& job, Steps steps) {
    const Band* found = find(job.bytes);
    if (!found) return Ran::kNotDone;
    Band band = *found;  // this call's own, since other threads run from here on
    Handle stream;
    if (!order().current_stream(stream)) return Ran::kRaised;
    return setup_.lock.around(Ran::kRaised, [&] {
      // The order is closed under this lock, and before the status board is unmapped.
      if (order().closed || __atomic_load_n(setup_.failed, __ATOMIC_ACQUIRE)) return Ran::kNotDone;
      return order().drive([&] { return steps(band, stream); }) ? Ran::kDone : Ran::kRaised;
    });
  }

  Refusal queue(Band& band, const Job& job, Handle stream) const {
    if (const Refusal refusal = order().enter(stream)) return refusal;
    const Grid grid = band.spread.grid(job.bytes);
    Launch& main = band.parameter.launch;
    main.source = job.source;
    main.destination = job.destination;
    main.bytes = job.bytes;
    main.call.count = job.bytes / main.call.item_bytes;
    main.salt = salt_of(main.call);
    main.timeout_ns = static_cast<u64>(job.timeout * 1e9);
    main.units = static_cast<u32>(grid.units);
    main.gated = grid.blocks > band.ungated_blocks;
    if (main.gated) {
      Launch gate = setup_.gate_parameter;
      gate.bytes = main.bytes;
      gate.call = main.call;
      gate.salt = main.salt;
      gate.timeout_ns = main.timeout_ns;
      if (const Refusal refusal = launch(setup_.gate, {1, 32, 1}, &gate, stream)) return refusal;
    }
    return launch(band.kernel_for(job), grid, &band.parameter, stream);
  }

  Refusal launch(Handle kernel, const Grid& grid, void* parameter, Handle stream) const {
    const auto blocks = static_cast<unsigned>(grid.blocks);
    const auto threads = static_cast<unsigned>(grid.threads);
    return order().launch({kernel, blocks, threads, 0, setup_.early}, parameter, stream);
  }

  const Setup setup_;
};

// Converters for "O&".

template <class T>
int to_struct(PyObject* bytes, void* out) {
  char* data;
  Py_ssize_t length;
  if (PyBytes_AsStringAndSize(bytes, &data, &length) < 0) return false;
  if (length != sizeof(T)) return refuse("a parameter has %zd bytes, not %zu", length, sizeof(T));
  std::memcpy(out, data, sizeof(T));
  return true;
}

int to_spread(PyObject* tuple, void* out) {
  Spread& s = *static_cast<Spread*>(out);
  if (!PyArg_Parse(tuple, "(KKKKKKKK)", &s.pieces, &s.unit_bytes, &s.most_units, &s.team_threads,
                   &s.teams, &s.pack, &s.blocks, &s.waiting_blocks)) {
    return false;
  }
  return (s.pieces && s.unit_bytes && s.most_units && s.teams && s.pack && s.blocks &&
          s.waiting_blocks) ||
         refuse("the spread is %R; none of its numbers may be 0", tuple);
}

int to_bytes(PyObject* object, void* out) {
  const u64 bytes = *static_cast<u64*>(out) = PyLong_AsUnsignedLongLong(object);
  if (PyErr_Occurred()) return false;
  return bytes < kMostBytes || refuse("nbytes is %R; it must be less than 2^59", object);
}

PyObject* plan_new(PyTypeObject*, PyObject* args, PyObject*) {
  PyObject* order;
  CudaPlan::Setup setup;
  if (!PyArg_ParseTuple(args, "O!O&O&O&O&p:CudaPlan", Boxed<StreamOrder>::type, &order, to_lock,
                        &setup.lock, to_pointer, &setup.failed, to_pointer, &setup.gate,
                        to_struct<Launch>, &setup.gate_parameter, &setup.early)) {
    return nullptr;
  }
  setup.order = Ref::to(order);
  return Boxed<CudaPlan>::make(std::move(setup));
}

PyObject* plan_add(PyObject* object, PyObject* args) {
  Band band;
  if (!PyArg_ParseTuple(args, "O&O&pO&O&O&O&IKK:add", to_bytes, &band.least, to_bytes, &band.most,
                        &band.whole_words, to_spread, &band.spread, to_struct<DirectLaunch>,
                        &band.parameter, to_pointer, &band.kernel, to_pointer, &band.direct_kernel,
                        &band.reached, &band.arena_bytes, &band.ungated_blocks)) {
    return nullptr;
  }
  Boxed<CudaPlan>::of(object).bands.push_back(band);
  Py_RETURN_NONE;
}

PyObject* plan_covers(PyObject* object, PyObject* nbytes) {
  u64 bytes;
  if (!to_bytes(nbytes, &bytes)) return nullptr;
  return PyBool_FromLong(Boxed<CudaPlan>::of(object).find(bytes) != nullptr);
}

PyObject* plan_clear(PyObject* object, PyObject*) {
  Boxed<CudaPlan>::of(object).bands.clear();
  Py_RETURN_NONE;
}

PyObject* plan_run(PyObject* object, PyObject* args) {
  Job job;
  if (!PyArg_ParseTuple(args, "O&O&O&d:run", to_pointer, &job.source, to_pointer, &job.destination,
                        to_bytes, &job.bytes, &job.timeout)) {
    return nullptr;
  }
  const Ran ran = Boxed<CudaPlan>::of(object).run(job);
  return ran == Ran::kRaised ? nullptr : PyBool_FromLong(ran == Ran::kDone);
}

PyObject* py_grid(PyObject*, PyObject* args) {
  Spread spread;
  u64 bytes;
  if (!PyArg_ParseTuple(args, "O&O&:grid", to_spread, &spread, to_bytes, &bytes)) return nullptr;
  const Grid grid = spread.grid(bytes);
  return Py_BuildValue("KKK", grid.blocks, grid.threads, grid.units);
}

PyMethodDef methods[] = {
    {"add", plan_add, METH_VARARGS, nullptr},
    {"covers", plan_covers, METH_O, nullptr},
    {"clear", plan_clear, METH_NOARGS, nullptr},
    {"run", plan_run, METH_VARARGS, nullptr},
    {},
};
PyMethodDef functions[] = {{"grid", py_grid, METH_VARARGS, nullptr}, {}};

}  // namespace
}  // namespace flagline::gpu

flagline::Plan* flagline::cuda_plan_in(PyObject* object) {
  using Box = Boxed<gpu::CudaPlan>;
  return Py_IS_TYPE(object, Box::type) ? &Box::of(object) : nullptr;
}

bool flagline::add_cuda_plan(PyObject* module) {
  using namespace gpu;
  return Boxed<CudaPlan>::add_to(module, "flagline.kernels.native._native.CudaPlan", plan_new,
                                 methods) &&
         PyModule_AddFunctions(module, functions) == 0;
}
