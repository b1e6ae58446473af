SECTIONS { .far 0x10000000 : { *(.far) } } INSERT AFTER .bss;
