/* The program counter in the context that a signal handler gets. */
#include <signal.h>
#include <ucontext.h>

#ifdef __aarch64__
#define COUNTER(context) (*(const char **)&((ucontext_t *)(context))->uc_mcontext.pc)
#else
#define COUNTER(context) (*(const char **)&((ucontext_t *)(context))->uc_mcontext.gregs[REG_RIP])
#endif
