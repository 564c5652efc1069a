// A test's extension: its bindings, its operators and its autograd Functions.
#include "launchers.h"

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavesInput : public torch::autograd::Function<SavesInput> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, double slope) {
    ctx->save_for_backward({x});
    ctx->saved_data["slope"] = slope;
    torch::NoGradGuard as_is_usual;
    return cube(x.detach().data());
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    TORCH_CHECK(grads[0].is_contiguous());
    const auto x = ctx->get_saved_variables()[0];
    return {product(grads[0], product(x, x)) * ctx->saved_data["slope"].toDouble(), at::Tensor()};
  }
};

class SavesSlopes : public torch::autograd::Function<SavesSlopes> {
 public:
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x) {
    at::AutoDispatchBelowADInplaceOrView guard;
    static auto op = c10::Dispatcher::singleton()
                         .findSchemaOrThrow("sample::cube_and_slopes", "")
                         .typed<std::vector<at::Tensor>(at::Tensor)>();
    const auto found = op.call(x);
    ctx->save_for_backward({found[1]});
    return found[0];
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    return {product(grads[0], ctx->get_saved_variables()[0])};
  }
};

struct Scaler {
  at::Tensor weight;
  at::Tensor apply(at::Tensor x) { return product(x, weight); }
};

TORCH_LIBRARY(sample, m) {
  m.def("cube(Tensor x) -> Tensor");
  m.def("cube_and_slopes(Tensor x) -> Tensor[]");
  m.def("with_backward(Tensor x) -> Tensor");
  m.def("product", &product);
}
TORCH_LIBRARY_IMPL(sample, CUDA, m) {
  m.impl("cube", &cube);
  m.impl("cube_and_slopes", &cube_and_slopes);
}
TORCH_LIBRARY_IMPL(sample, Autograd, m) {
  m.impl("with_backward", [](const at::Tensor& x) { return SavesSlopes::apply(x); });
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("cube", &cube, "x to the third", py::arg("x"));
  m.def("between", [](at::Tensor x) { return cube(cube(x).sin().cumsum(0)); });
  m.def("saves_input", [](at::Tensor x, double slope) { return SavesInput::apply(x, slope); });
  m.def("saves_slopes", [](at::Tensor x) { return SavesSlopes::apply(x); });
  m.def("times_item", [](at::Tensor x) { return cube(x) * x.sum().item<double>(); });
  m.def("times_number", [](at::Tensor x, double factor) { return cube(x) * factor; });
  m.def("times_first", [](at::Tensor x) { return cube(x) * x.data_ptr<double>()[0]; });
  m.def("times_count", [](at::Tensor x, at::Tensor n) { return cube(x) * n.data_ptr<int64_t>()[0]; });
  m.def("reads_result", [](at::Tensor x) {
    const auto y = cube(x);
    return x * y.accessor<double, 1>()[1];
  });
  m.def("reads_after_aten", [](at::Tensor x) {
    auto y = torch::ones_like(x);
    const double* early = y.data_ptr<double>();
    y.mul_(x);
    return x * early[0];
  });
  m.def("reads_past_a_view", [](at::Tensor x) { return x * x.slice(0, 0, 1).data_ptr<double>()[3]; });
  m.def("reads_storage", [](at::Tensor x) { return x * *(const double*)x.storage().data(); });
  m.def("reads_scalar", [](at::Tensor x) { return x * at::_local_scalar_dense(x[0]); });
  m.def("iterates", [](at::Tensor x) {
    auto y = torch::empty_like(x);
    at::TensorIterator::unary_op(y, x).for_each([](char** data, const int64_t* strides, int64_t n) {
      while (n--) *(double*)(data[0] + n * strides[0]) = 2 * *(double*)(data[1] + n * strides[1]);
    });
    return x + y;
  });
  m.def("refills", [](at::Tensor x, at::Tensor buffer) {
    auto total = cube(buffer.copy_(x));
    total = total + cube(buffer.mul_(2));
    at::_foreach_add_({buffer}, 1);
    return total + cube(buffer);
  });
  m.def("copies_itself", [](at::Tensor x) {
    auto y = torch::empty_like(x);
    std::memcpy(y.data_ptr(), x.data_ptr(), x.nbytes());
    return y;
  });
  m.def("asserts", [](int n) { assert(n > 0); });
  m.def("exits", [] { exit(-1); });
  py::class_<Scaler>(m, "Scaler").def(py::init<at::Tensor>()).def("apply", &Scaler::apply);
  bind_memory(m);
}
