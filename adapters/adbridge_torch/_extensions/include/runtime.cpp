// The C++ side of calls.py. Each extension has its own copy, and its own `host` in Python.
// toolchain.py binds the functions named `adbridge_*` in place of PyTorch's inline ones.
#include <atomic>

namespace {
#include <taken.h>
#include <writes.h>

PyObject* host;
thread_local Taken taken;

template <class... A> py::object ask(const char* method, A&&... args) {
  for (const at::Tensor& x : taken.news()) py::handle(host).attr("address_of")(x);
  return py::handle(host).attr(method)(std::forward<A>(args)...);
}

// A thread that Python does not know must not wait for the GIL: its caller may hold that.
bool can_ask() { return host && PyGILState_GetThisThreadState(); }

void require_python(const char* what) {
  TORCH_CHECK(can_ask(), "adbridge: ", what, " cannot run in a static initialiser, or on a thread ",
              "that the extension started. Move it into a function that Python calls.");
}

struct Dim { unsigned x, y, z; };
struct Configuration { Dim grid, block; size_t shared; };
struct Field { size_t parameter, offset, bytes, is_pointer; };
struct Kernel {
  std::string file, name;
  std::optional<std::vector<Field>> fields;
};
struct Range { uintptr_t start, end; };

// Static initialisers fill these, in any order.
template <class T> T& global() { static T& it = *new T; return it; }
using Kernels = std::unordered_map<const void*, Kernel>;
using Symbols = std::vector<std::tuple<std::string, std::string, uintptr_t, size_t, bool>>;
using Libraries = std::vector<std::function<void()>>;

thread_local std::vector<Configuration> configurations;
thread_local int gpu = -1;
thread_local bool is_in_call;

// The memory that host code must not use itself. A violation cannot be thrown from where it is
// found, so it is reported when the call ends.
std::atomic<int> watching_threads;
thread_local std::vector<Range> watched;
thread_local uintptr_t violation;

inline void look_at(const volatile void* memory, size_t bytes) {
  if (!watching_threads.load(std::memory_order_relaxed)) return;
  const auto at = (uintptr_t)memory;
  for (const Range& range : watched)
    if (at < range.end && at + bytes > range.start && !violation) violation = std::max(at, range.start);
}

void watch(uintptr_t start, uintptr_t end) {
  watching_threads += watched.empty();
  watched.push_back({start, end});
}

// A write may destroy what a backward needs, or give a derivative to memory whose address is out.
void observe_writes() {
  const auto before = [](const at::Tensor& x) {
    py::gil_scoped_acquire gil;
    if (x.defined()) py::handle(host).attr("will_write")(x);
  };
  const auto after = [] {
    py::gil_scoped_acquire gil;
    taken.watch_active(watch), py::handle(host).attr("has_written")();
  };
  Writes::observe(before, after);
}

void begin_call(int device, bool has_kept_inputs) {
  gpu = device, is_in_call = true, taken.begin(gpu < 0);
  if (has_kept_inputs) observe_writes();
}

// Gives the violation. With one, or if they are `wanted`, also the tensors that `taken` had watched.
std::pair<uintptr_t, std::vector<Taken::Watched>> end_call(bool wanted) {
  auto tensors = violation || wanted ? taken.watched() : std::vector<Taken::Watched>();
  gpu = -1, is_in_call = false, taken.end(), Writes::stop();
  watching_threads -= !watched.empty();
  watched.clear();
  return {std::exchange(violation, 0), std::move(tensors)};
}

bool is_float(const at::Tensor& x) { return x.defined() && (x.is_floating_point() || x.is_complex()); }
bool is_dense(const at::Tensor& x) { return x.defined() && x.layout() == at::kStrided && !x.is_nested(); }
constexpr const char *TOKEN = "adbridge token", *CONTIGUOUS = "adbridge contiguous";
}  // namespace

// Host code is compiled as for ThreadSanitizer, which calls these before each access to memory.
extern "C" {
#define ADBRIDGE_ACCESS(name, bytes) void __tsan_##name##bytes(const void* at) { look_at(at, bytes); }
#define ADBRIDGE_ACCESSES(bytes) \
  ADBRIDGE_ACCESS(read, bytes) ADBRIDGE_ACCESS(write, bytes) \
  ADBRIDGE_ACCESS(unaligned_read, bytes) ADBRIDGE_ACCESS(unaligned_write, bytes)
ADBRIDGE_ACCESSES(1) ADBRIDGE_ACCESSES(2) ADBRIDGE_ACCESSES(4) ADBRIDGE_ACCESSES(8) ADBRIDGE_ACCESSES(16)
void __tsan_init() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void* __tsan_memset(void* to, int byte, size_t bytes) { return look_at(to, bytes), memset(to, byte, bytes); }
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  return look_at(to, bytes), look_at(from, bytes), memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }

// What clang calls to register and to launch kernels. Its "binary" is the source's path.
void* __cudaRegisterFatBinary(const char** wrapper) { return (void*)wrapper[1]; }
void __cudaRegisterFatBinaryEnd(void*) {}
void __cudaUnregisterFatBinary(void*) {}
int __cudaRegisterFunction(const char* file, const void* stub, const char* symbol, ...) {
  return global<Kernels>().insert({stub, {file, c10::demangle(symbol)}}), 0;
}
unsigned __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, void*) {
  return configurations.push_back({grid, block, shared}), 0;
}
int __cudaPopCallConfiguration(Dim* grid, Dim* block, size_t* shared, void** stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  return *grid = last.grid, *block = last.block, *shared = last.shared, *stream = nullptr, 0;
}
int cudaLaunchKernel(const void* stub, Dim grid, Dim block, void** args, size_t shared, void*) {
  require_python("a launch");
  py::gil_scoped_acquire gil;
  const auto found = global<Kernels>().find(stub);
  TORCH_CHECK(found != global<Kernels>().end(), "adbridge: cudaLaunchKernel is given no __global__ function.");
  Kernel& kernel = found->second;
  if (!kernel.fields) {
    std::vector<Field> fields;
    using Rows = std::vector<std::array<size_t, 4>>;
    for (const auto& x : ask("fields", (uintptr_t)stub, py::bytes(kernel.file), kernel.name).cast<Rows>())
      fields.push_back({x[0], x[1], x[2], x[3]});
    kernel.fields = fields;
  }
  const unsigned sizes[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(std::min<size_t>(shared, ~0u))};
  std::string packed((const char*)sizes, sizeof sizes);
  std::string key = std::string((const char*)&stub, sizeof stub) + packed;
  std::vector<at::Tensor> tensors;
  bool has_key = true;
  for (const Field& field : *kernel.fields) {
    const char* bytes = (const char*)args[field.parameter] + field.offset;
    packed.append(bytes, field.bytes);
    if (field.is_pointer) has_key &= taken.describe(*(const uintptr_t*)bytes, key, tensors);
    else key.append(bytes, field.bytes);
  }
  const Writes::Pause pause;  // a launch sees to its own
  const py::bytes given(packed), known_as(has_key ? key : "");
  if (has_key && py::handle(host).attr("repeat")(known_as, given, tensors).cast<bool>())
    taken.watch_active(watch);
  else
    ask("launch", (uintptr_t)stub, given, known_as);
  return 0;
}

void* adbridge_data_ptr(const at::TensorBase* x) { return adbridge::address_of(*x); }
const c10::Storage& adbridge_storage(const at::TensorBase* x) {
  const c10::Storage& own = storage_of(*x);
  return adbridge::address_of(*x), own;
}
bool adbridge_device_is_cuda(const c10::Device* x) {
  return x->type() == c10::kCUDA || (gpu < 0 && (x->is_cpu() || x->is_meta()));
}
bool adbridge_tensor_is_cuda(const at::TensorBase* x) {
  return x->defined() && (x->device().type() == c10::kCUDA || (gpu < 0 && (x->is_cpu() || x->is_meta())));
}
bool adbridge_type_is_cuda(const at::DeprecatedTypeProperties* x) {
  return x->device_type() == c10::kCUDA || gpu < 0;
}

// A tensor from `from_blob` has no history. If its memory is a known tensor's, a view of that has.
at::Tensor __real__ZN2at11TensorMaker11make_tensorEv(at::TensorMaker*);
at::Tensor __wrap__ZN2at11TensorMaker11make_tensorEv(at::TensorMaker* maker) {
  if (!can_ask()) return __real__ZN2at11TensorMaker11make_tensorEv(maker);
  const auto address = (uintptr_t)maker->data_;
  if (!maker->device_ && maker->opts_.has_device()) maker->device_ = maker->opts_.device();
  const at::Tensor made = __real__ZN2at11TensorMaker11make_tensorEv(maker);
  py::gil_scoped_acquire gil;
  return ask("from_blob", address, made).cast<at::Tensor>();
}

// An iterator hands out its operands' addresses.
using Loop = at::TensorIteratorBase::loop2d_t;
#define ADBRIDGE_ITERATES(Result, symbol, parameters, arguments) \
  Result __real_##symbol parameters; \
  Result __wrap_##symbol parameters { \
    for (int at = 0; at < it->ntensors(); at++) adbridge::address_of(it->tensor_base(at)); \
    return __real_##symbol arguments; \
  }
ADBRIDGE_ITERATES(void*, _ZNK2at18TensorIteratorBase8data_ptrEl, (at::TensorIteratorBase* it, int64_t which), (it, which))
ADBRIDGE_ITERATES(void, _ZN2at18TensorIteratorBase8for_eachEN3c1012function_refIFvPPcPKlllEEEl,
                  (at::TensorIteratorBase* it, Loop loop, int64_t grain), (it, loop, grain))
ADBRIDGE_ITERATES(void, _ZN2at18TensorIteratorBase15parallel_reduceEN3c1012function_refIFvPPcPKlllEEE,
                  (at::TensorIteratorBase* it, Loop loop), (it, loop))
ADBRIDGE_ITERATES(void, _ZNK2at18TensorIteratorBase15serial_for_eachEN3c1012function_refIFvPPcPKlllEEENS_5RangeE,
                  (at::TensorIteratorBase* it, Loop loop, at::Range range), (it, loop, range))

PyObject* adbridge_attach(PyObject* given) {
  host = py::handle(given).inc_ref().ptr();
  const auto register_operators = [] {
    for (const auto& library : std::exchange(global<Libraries>(), {})) library();
  };
  return py::make_tuple(py::cpp_function(watch), py::cpp_function(begin_call), py::cpp_function(end_call),
                        py::cpp_function([] { return global<Symbols>(); }), py::cpp_function(register_operators))
      .release().ptr();
}
}

at::Scalar at::_ops::item::call(const at::Tensor& x) {
  if (is_float(x) && can_ask()) {
    py::gil_scoped_acquire gil;
    ask("take_number", x);
  }
  return at::native::item(x);
}
at::Scalar at::_ops::_local_scalar_dense::call(const at::Tensor& x) { return item::call(x); }

static bool keeps_history() {
  if (!c10::GradMode::is_enabled() || !can_ask()) return false;
  py::gil_scoped_acquire gil;
  return ask("keeps_history").cast<bool>();
}
void c10::GradMode::set_enabled(bool enabled) {
  c10::AutogradState::get_tls_state().set_grad_mode(enabled || keeps_history());
}
at::Tensor at::_ops::detach::call(const at::Tensor& x) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload_name).typed<schema>();
  return keeps_history() ? x.alias() : op.call(x);
}
at::TensorBase at::TensorBase::data() const { return Tensor(*this).detach(); }
at::TensorBase at::TensorBase::variable_data() const { return data(); }

void at::checkSameGPU(CheckedFrom caller, const TensorArg& a, const TensorArg& b) {
  TORCH_CHECK(a->device() == b->device(), caller, ": ", a, " is on ", a->device(), ", but ", b, " on ", b->device());
}
void at::checkAllSameGPU(CheckedFrom caller, ArrayRef<TensorArg> tensors) {
  const TensorArg* first = nullptr;
  for (const TensorArg& x : tensors)
    if (x->defined()) checkSameGPU(caller, *(first = first ? first : &x), x);
}

namespace adbridge {
void refuse(const char* name) {
  require_python(name);
  py::gil_scoped_acquire gil;
  ask("refuse", name);
  std::abort();
}
void assertion_failed(const char* text, const char* file, unsigned line, const char*) {
  throw std::runtime_error(c10::str(file, ":", line, ": the assertion `", text, "` fails."));
}
void exited(int status) {
  throw std::runtime_error(c10::str("The extension would end the process, with the status ", status, "."));
}

void* address_of(const at::TensorBase& x) {
  TORCH_CHECK(x.defined(), "Cannot access data pointer of an undefined Tensor");
  if (!can_ask()) return x.unsafeGetTensorImpl()->mutable_data();
  py::gil_scoped_acquire gil;
  if (is_in_call) observe_writes();
  if (void* address = taken.take(at::Tensor(x))) return taken.watch_active(watch), address;
  return (void*)ask("address_of", at::Tensor(x)).cast<uintptr_t>();
}
void* address_of(const at::TensorBase& x, at::ScalarType type) {
  TORCH_CHECK(x.scalar_type() == type, "expected scalar type ", type, " but found ", x.scalar_type());
  return address_of(x);
}

#define ADBRIDGE_IN_PYTHON(what) require_python(what); py::gil_scoped_acquire gil
void* allocate(size_t bytes) {
  ADBRIDGE_IN_PYTHON("cudaMalloc");
  return (void*)ask("allocate", bytes).cast<uintptr_t>();
}
void release(void* memory) {
  if (!can_ask() || !Py_IsInitialized()) return;  // as from a static destructor
  py::gil_scoped_acquire gil;
  ask("release", (uintptr_t)memory);
}
void copy(void* to, const void* from, size_t bytes) {
  ADBRIDGE_IN_PYTHON("cudaMemcpy");
  ask("copy", (uintptr_t)to, (uintptr_t)from, bytes);
}
void fill(void* to, int byte, size_t bytes) {
  ADBRIDGE_IN_PYTHON("cudaMemset");
  ask("fill", (uintptr_t)to, byte & 255, bytes);
}
at::Tensor made(at::Tensor x) {
  const bool in_torch_func = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  if (!in_torch_func || !can_ask()) return x;
  py::gil_scoped_acquire gil;
  return ask("made", x).cast<at::Tensor>();
}
int capability() {
  ADBRIDGE_IN_PYTHON("cudaGetDeviceProperties");
  return ask("capability").cast<int>();
}
c10::Device device() { return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu); }

Symbol::Symbol(const char* file, const char* name, const volatile void* address, size_t bytes, bool is_array) {
  global<Symbols>().push_back({file, name, (uintptr_t)address, bytes, is_array});
}

Library::Library(torch::Library::Kind kind, void (*define)(torch::Library&), const char* space,
                 std::optional<c10::DispatchKey> key, const char* file, uint32_t line) {
  global<Libraries>().push_back([=] { define(*new torch::Library(kind, space, key, file, line)); });
}

bool derives() {
  py::gil_scoped_acquire gil;
  return ask("derives").cast<bool>();
}

void run_derived(const std::string& name, const variable_list& inputs, const std::function<variable_list()>& forward) {
  py::gil_scoped_acquire gil;
  ask("run_derived", name, inputs, py::cpp_function(forward));
}

void note_forward(const std::string& name, AutogradContext* ctx, const variable_list& inputs, const variable_list& outputs) {
  if (std::none_of(inputs.begin(), inputs.end(), [](auto& x) { return x.defined() && x.requires_grad(); })) return;
  variable_list kept = ctx->to_save_;
  for (const auto& [key, value] : ctx->saved_data)
    value.visit([&](const at::IValue& x) { return x.isTensor() && (kept.push_back(x.toTensor()), true); });
  const auto has_history = [&](const at::Tensor& x) {
    const auto is_it = [&](const at::Tensor& y) { return x.is_same(y); };
    const bool is_output = std::any_of(outputs.begin(), outputs.end(), is_it);
    return !is_float(x) || std::any_of(inputs.begin(), inputs.end(), is_it) ||
           (is_output && !ctx->get_non_differentiable().count(x.unsafeGetTensorImpl()));
  };
  py::gil_scoped_acquire gil;
  // Many a backward takes a cotangent to be contiguous if its result was.
  c10::List<bool> are_contiguous;
  if (!ask("keeps_strides").cast<bool>())
    for (const at::Tensor& y : outputs) are_contiguous.push_back(is_dense(y) && y.is_contiguous());
  ctx->saved_data[CONTIGUOUS] = are_contiguous;
  if (std::all_of(kept.begin(), kept.end(), has_history)) return;
  ctx->saved_data[TOKEN] = ask("token", name, inputs).cast<at::Tensor>();
}

variable_list run_backward(const std::string& name, AutogradContext* ctx, variable_list& grads,
                           const std::function<variable_list()>& backward) {
  const auto are_contiguous = ctx->saved_data[CONTIGUOUS].toBoolList();
  for (size_t at = 0; at < are_contiguous.size(); at++)
    if (are_contiguous[at] && is_dense(grads[at])) grads[at] = grads[at].contiguous();
  py::gil_scoped_acquire gil;
  const auto token = ctx->saved_data.find(TOKEN);
  const at::Tensor given = token == ctx->saved_data.end() ? at::Tensor() : token->second.toTensor();
  variable_list results;
  for (const auto& x : ask("run_backward", name, given, grads, py::cpp_function(backward)))
    results.push_back(x.is_none() ? at::Tensor() : x.cast<at::Tensor>());
  return results;
}
}  // namespace adbridge
