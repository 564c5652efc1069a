// mma.h, so that a kernel that uses tensor cores parses, and is refused by name.
namespace nvcuda::wmma {
struct row_major;
struct col_major;
struct matrix_a;
struct matrix_b;
struct accumulator;
namespace precision { struct tf32; }
enum layout_t { mem_row_major, mem_col_major };
template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  static constexpr int num_elements = 8, num_storage_elements = 8;
  float x[num_elements];
};
ADBRIDGE_GPU_ONLY("tensor", void, fill_fragment) ADBRIDGE_GPU_ONLY("tensor", void, mma_sync)
ADBRIDGE_GPU_ONLY("tensor", void, load_matrix_sync) ADBRIDGE_GPU_ONLY("tensor", void, store_matrix_sync)
ADBRIDGE_GPU_ONLY("tensor", float, __float_to_tf32)
}  // namespace nvcuda::wmma
