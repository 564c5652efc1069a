// It stands before every source of an extension, and is precompiled. runtime.cpp has the rest.
#define NDEBUG  // as PyTorch itself is built: its headers' own assertions read state that it does not keep
#include <torch/extension.h>
#include <torch/script.h>

#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorUtils.h>
#undef NDEBUG

namespace adbridge {
[[noreturn]] void refuse(const char* name);
[[noreturn]] void assertion_failed(const char* text, const char* file, unsigned line, const char*);
[[noreturn]] void exited(int status = 1);

void* address_of(const at::TensorBase&);
void* address_of(const at::TensorBase&, at::ScalarType);
void* allocate(size_t bytes);
void release(void*);
void copy(void* to, const void* from, size_t bytes);
void fill(void* to, int byte, size_t bytes);
int capability();
at::Tensor made(at::Tensor);  // by a factory

// What "cuda" means in this call.
c10::Device device();
inline const char* device_name() { return device().is_cpu() ? "cpu" : "cuda"; }

// A __constant__ or __device__ variable, by its source file and its name.
struct Symbol {
  Symbol(const char* file, const char* name, const volatile void* address, size_t bytes, bool is_array);
};

// In place of TORCH_LIBRARY's. It registers later, where an error need not end the process.
struct Library {
  Library(torch::Library::Kind, void (*)(torch::Library&), const char* space,
          std::optional<c10::DispatchKey>, const char* file, uint32_t line);
};

// What a call of a library that is not here gives, and what such a library's constants are.
struct Absent {
  long value = 0;
  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>> constexpr operator T() const {
    if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) return nullptr;
    else return T(value);
  }
  template <class T> constexpr bool operator==(const T&) const { return false; }
};

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
bool derives();
void run_derived(const std::string& name, const variable_list& inputs,
                 const std::function<variable_list()>& forward);
void note_forward(const std::string& name, AutogradContext*, const variable_list& inputs,
                  const variable_list& outputs);
variable_list run_backward(const std::string& name, AutogradContext*, variable_list& grads,
                           const std::function<variable_list()>& backward);

template <class... A> variable_list tensors_in(const A&... values) {
  std::vector<bool> are_tensors;
  variable_list found;
  torch::autograd::extract_vars(are_tensors, found, values...);
  return found;
}

// The same Function, whose backward is a call into the extension too.
template <class T> struct Scoped : torch::autograd::Function<Scoped<T>> {
  template <class... A> static auto forward(AutogradContext* ctx, A&&... args) {
    const auto inputs = tensors_in(args...);
    auto results = T::forward(ctx, std::forward<A>(args)...);
    note_forward(c10::demangle(typeid(T).name()), ctx, inputs, tensors_in(results));
    return results;
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    return run_backward(c10::demangle(typeid(T).name()), ctx, grads, [&] { return T::backward(ctx, grads); });
  }
};

// In place of torch::autograd::Function.
template <class T> struct Function {
  template <class X = T, class... A> static auto apply(A&&... args) -> torch::autograd::forward_t<X, A...> {
    if (!derives()) return Scoped<X>::apply(std::forward<A>(args)...);
    torch::autograd::forward_t<X, A...> results;
    run_derived(c10::demangle(typeid(X).name()), tensors_in(args...), [&] {
      AutogradContext ctx;
      results = X::forward(&ctx, std::forward<A>(args)...);
      const auto settle = [&](at::Tensor& y) {
        if (ctx.get_non_differentiable().count(y.unsafeGetTensorImpl())) y = y.detach();
      };
      auto varying = tensors_in(results);
      std::erase_if(varying, [&](auto& y) { return ctx.get_non_differentiable().count(y.unsafeGetTensorImpl()); });
      if constexpr (std::is_same_v<decltype(results), at::Tensor>) settle(results);
      else for (auto& y : results) settle(y);
      return varying;
    });
    return results;
  }
};
}  // namespace adbridge

// host_text.py writes these in place of the names that they resemble.
namespace c10 {
constexpr DeviceType adbridge_cuda() {
  return std::is_constant_evaluated() ? DeviceType::CUDA : adbridge::device().type();
}
}  // namespace c10
[[noreturn]] inline void adbridge_exit(int status = 1) { adbridge::exited(status); }
namespace std {
using ::adbridge_exit;
}

// PyTorch's library has these too. An extension's own copies take precedence for its code.
namespace at {
template <class T> T* TensorBase::data_ptr() const { return mutable_data_ptr<T>(); }
template <class T> T* TensorBase::mutable_data_ptr() const {
  return (T*)adbridge::address_of(*this, c10::CppTypeToScalarType<std::remove_const_t<T>>::value);
}
template <class T> T Tensor::item() const { return item().to<T>(); }
#ifdef ADBRIDGE_TWO_CONST_POINTERS
template <class T, std::enable_if_t<!std::is_const_v<T>, int>> const T* TensorBase::const_data_ptr() const {
  return mutable_data_ptr<T>();
}
template <class T, std::enable_if_t<std::is_const_v<T>, int>>
const std::remove_const_t<T>* TensorBase::const_data_ptr() const { return mutable_data_ptr<T>(); }
#else
template <class T> const T* TensorBase::const_data_ptr() const { return mutable_data_ptr<T>(); }
#endif

// PyTorch declares it only for nvcc.
template <class T> struct RestrictPtrTraits { using PtrType = T*; };
}  // namespace at

// Published code still writes AT_DISPATCH_...(x.type(), ...), which PyTorch took until 2.6.
namespace detail {
inline at::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) { return type.scalarType(); }
}  // namespace detail
