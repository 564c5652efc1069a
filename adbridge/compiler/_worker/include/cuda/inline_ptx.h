// Turns `asm(...)` and `asm volatile(...)` into a call that is an error only if a thread reaches
// it. The host's compiler would reject PTX's constraints wherever they stand.
constexpr int adbridge_operands = 0;
#define adbridge_operands(...) 0
#define volatile(...)
#define __volatile__(...)
#define asm adbridge_gpu_only("ptx", ""), adbridge_operands
#define __asm asm
#define __asm__ asm
