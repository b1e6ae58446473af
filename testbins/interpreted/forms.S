/* Each form runs on operands of its own: in rax, rcx, rdx and the flags or in three vectors, and in memory at rbx. */
    .intel_syntax noprefix
    .macro g form:vararg
    add rbx, 24
    mov rax, [rbx]
    mov rcx, [rbx + 8]
    mov rdx, [rbx + 16]
    cmp ecx, edx
    \form
    .endm
    .macro v form:vararg
    add rbx, 16
    vmovdqu ymm0, [rbx]
    vmovdqu ymm1, [rbx + 8]
    vmovdqu ymm2, [rbx + 16]
    \form
    .endm
    .macro z form:vararg
    add rbx, 16
    vmovdqu64 zmm0, [rbx]
    vmovdqu64 zmm1, [rbx + 8]
    vmovdqu64 zmm18, [rbx + 16]
    kmovq k1, [rbx]
    kmovq k2, [rbx + 8]
    \form
    .endm

    .text
    .globl forms
forms:
    push rbx
    mov rbx, rdi
    .irp op, add, sub, cmp, and, test, or, xor, adc, sbb, mov, xchg
    g \op rax, rcx
    g \op eax, eax
    g \op [rbx + 32], cx
    g \op ah, cl
    .endr
    .irp op, add, cmp, and, or, sbb, mov
    g \op rax, -2
    g \op byte ptr [rbx + 33], 0x81
    .endr
    .irp op, inc, dec, neg, not, mul, imul
    g \op ecx
    g \op byte ptr [rbx + 32]
    g \op rcx
    .endr
    .irp op, shl, shr, sar, rol, ror
    g \op rax, 13
    g \op eax, cl
    g \op ax, 1
    g \op al, cl
    .endr
    .irp op, bsf, bsr, tzcnt, lzcnt, popcnt, blsr, blsi, blsmsk, imul, bt, bts, btr, btc, xadd
    g \op rax, rcx
    g \op eax, ecx
    .endr
    .irp op, shlx, shrx, sarx, andn, bzhi, pdep, pext, mulx
    g \op rax, rcx, rdx
    g \op eax, ecx, edx
    .endr
    .irp cc, o, b, e, be, s, p, l, le, no, ae, ne, a, ns, np, ge, g
    g cmov\cc eax, ecx
    set\cc dl
    j\cc 1f
    nop
1:
    .endr
    .irp op, cbw, cwde, cdqe, cwd, cdq, cqo, stc, clc, endbr64, mfence
    g \op
    .endr
    .irp op, movzx, movsx
    g \op eax, ch
    g \op ax, cl
    g \op rax, word ptr [rbx]
    .endr
    g movsxd rax, ecx
    g movabs rax, 0x1122334455667788
    g lea rax, [rcx + 8 * rdx - 5]
    g lea eax, [rcx + rdx]
    g lea rax, [ecx + 2 * edx - 1]
    g lea rax, [rip + forms]
    g mov rax, fs:0x28
    g imul eax, ecx, -77
    g rorx eax, ecx, 5
    g shld rax, rdx, cl
    g shrd eax, edx, 7
    g bswap eax
    g movbe rax, [rbx]
    g crc32 rax, rcx
    g crc32 eax, cl
    g lock cmpxchg [rbx + 8], edx
    g lock cmpxchg [rbx], rdx
    g lock xadd [rbx + 32], ecx
    g bt dword ptr [rbx], 9
    g movsx rcx, cl
    bts [rbx + 32], rcx
    g push qword ptr [rbx]
    pop rdx
    g or rcx, 1
    xor edx, edx
    div rcx
    g or ecx, 3
    shr eax, 1
    cdq
    idiv ecx
    g or cl, 1
    mov ah, 0
    div cl
    g and ecx, 31
    lea rsi, [rbx + 1]
    lea rdi, [rbx + 4]
    rep movsb
    g and ecx, 3
    mov rdi, rbx
    rep stosd
    movsq
    jrcxz 1f
    nop
1:
    .irp op, pand, pandn, por, pxor, paddb, paddq, psubw, psubd, paddusb, psubusb, pmullw, pmulld, pmuludq, pcmpeqb, pcmpeqd, pcmpgtb, pcmpgtq, pminub, pmaxud, pminsd, punpcklbw, punpckhwd, punpckldq, punpckhqdq, pshufb, addps, mulpd
    v \op xmm0, xmm1
    v\op ymm0, ymm2, [rbx]
    .endr
    .irp op, addsd, subss, mulsd, divsd, divss, sqrtsd, minsd, maxss, cmpltsd, cmpneqss, cmpnlesd, movsd, movss, cvtss2sd, cvtsd2ss, movhlps, movlhps
    v \op xmm0, xmm1
    v\op xmm0, xmm2, xmm1
    .endr
    .irp op, ucomisd, comiss, vucomiss, movq, vmovq, movddup, movaps, vmovaps, ptest, pmovzxbw, pmovzxdq, vpbroadcastb
    v \op xmm0, xmm1
    .endr
    .irp op, vfmadd132sd, vfmsub213ss, vfnmadd231sd, vfnmsub231sd
    v \op xmm0, xmm1, xmm2
    .endr
    .irp op, pshufd, pshuflw, pshufhw, shufps, shufpd, pblendw, palignr
    v \op xmm0, xmm1, 0x1b
    \op xmm2, xmm1, 6
    .endr
    .irp op, pslld, psrlq, psraw, pslldq, psrldq
    v \op xmm0, 5
    v\op ymm1, ymm2, 17
    .endr
    .irp op, movq, movsd, movss, movhps, movlps, movups, vmovd
    v \op [rbx + 40], xmm0
    \op xmm1, [rbx + 36]
    .endr
    v pxor xmm0, xmm0
    v vpcmpeqd ymm0, ymm1, ymm1
    v pmovmskb eax, xmm0
    vpmovmskb ecx, ymm1
    movmskpd edx, xmm2
    v pextrw eax, xmm0, 5
    pinsrq xmm1, rax, 1
    vpinsrb xmm2, xmm0, eax, 9
    v movd eax, xmm0
    movq xmm1, rax
    v cvttsd2si rax, xmm0
    v cvttss2si eax, xmm0
    g cvtsi2sd xmm0, eax
    cvtsi2ss xmm1, rcx
    v vinserti128 ymm0, ymm1, xmm2, 1
    vextracti128 xmm1, ymm2, 1
    v vpermq ymm0, ymm1, 0x9c
    vpblendd ymm1, ymm0, ymm2, 0x35
    vpalignr ymm2, ymm0, ymm1, 3
    v vpbroadcastq ymm0, [rbx]
    vptest ymm0, ymm1
    vzeroupper
    /* These have no translation. */
    g rdtsc
    g rcl eax, 1
    g bextr eax, ecx, edx
    v pmaddwd xmm0, xmm1
    v vpsadbw xmm0, xmm1, xmm2
    v pcmpistri xmm0, xmm1, 2
    fld1
    fstp qword ptr [rbx - 64]
    mov rax, rbx
    pop rbx
    ret

    .globl wide_forms
wide_forms:
    push rbx
    mov rbx, rdi
    .irp op, vpcmpeqb, vpcmpltub, vpcmpnled, vpcmpneqb, vptestmb, vptestnmd
    z \op k3, zmm0, zmm1
    \op k3{k1}, ymm18, [rbx]
    .endr
    .irp op, vpaddb, vpminub, vpxorq
    z \op zmm0{k1}, zmm1, zmm18
    \op ymm18{k2}{z}, ymm0, [rbx]
    .endr
    .irp op, kandq, kandnd, kord, kxorw, kxnorb, kunpckdq
    z \op k3, k1, k2
    .endr
    .irp op, kortestd, ktestq, knotw, kmovb
    z \op k1, k2
    .endr
    z vmovdqu8 [rbx + 32]{k1}, ymm18
    z vmovdqu8 zmm0{k1}{z}, [rbx + 3]
    z vpternlogd ymm0{k1}, ymm1, ymm18, 0xde
    z vpaddd zmm0, zmm1, [rbx]{1to16}
    z kmovd eax, k1
    vpbroadcastb zmm0, eax
    vzeroupper
    mov rax, rbx
    pop rbx
    ret

    .section .note.GNU-stack, "", @progbits
