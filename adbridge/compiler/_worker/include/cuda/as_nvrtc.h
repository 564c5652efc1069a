// Puts libcu++ in its mode for NVRTC, in which it needs no header of the host's.
#undef __clang__
#undef __GNUC__
#define __CUDACC_RTC__ 1
#define CCCL_DISABLE_FP16_SUPPORT
#define _CCCL_DISABLE_INT128
#define ADBRIDGE_OWN_HALVES
