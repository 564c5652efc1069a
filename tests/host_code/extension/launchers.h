#pragma once
#include <torch/extension.h>

#define CHECK_INPUT(x) \
  TORCH_CHECK(x.is_cuda(), #x " must be a CUDA tensor"); \
  TORCH_CHECK(x.is_contiguous(), #x " must be contiguous")

at::Tensor cube(const at::Tensor& x);
at::Tensor product(const at::Tensor& a, const at::Tensor& b);
std::vector<at::Tensor> cube_and_slopes(at::Tensor x);
void bind_memory(pybind11::module& m);
