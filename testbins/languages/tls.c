/* GDC's run-time library asks for this, which a static C library lacks. There is one module. */
#define _GNU_SOURCE
#include <link.h>

static int find(struct dl_phdr_info *module, size_t size, void *block) {
    *(void **)block = module->dlpi_tls_data;
    return 1;
}

void *__tls_get_addr(void *index) {
    void *block;
    dl_iterate_phdr(find, &block);
    return block;
}
