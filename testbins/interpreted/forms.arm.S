/* Each form runs on operands of its own: in x0 to x2 and the flags or in three vectors, and in memory at x9. */
    .arch armv8.2-a+crc+lse+rcpc
    .macro g form:vararg
    ldp x0, x1, [x9, 24]!
    ldr x2, [x9, 16]
    cmp w1, w2
    \form
    .endm
    .macro v form:vararg
    ldp q0, q1, [x9, 16]!
    ldur q2, [x9, 8]
    \form
    .endm

    .text
    .globl forms
forms:
    mov x9, x0
    .irp op, add, adds, sub, subs
    g \op x0, x1, x2, lsl 3
    \op w3, w1, w2, asr 7
    \op x3, x1, w2, sxth 2
    \op w3, w1, w2, uxtb
    \op x3, x1, 0x123, lsl 12
    \op w3, w1, w2
    .endr
    .irp op, and, ands, orr, eor
    g \op x0, x1, 0x0ff00ff00ff00ff0
    \op w3, w1, 0x80000003
    \op x3, x1, x2, ror 9
    .endr
    .irp op, bic, bics, orn, eon, adc, adcs, sbc, sbcs, udiv, sdiv, lsl, lsr, asr, ror, mul
    g \op x0, x1, x2
    \op w3, w1, w2
    .endr
    .irp op, ubfx, sbfx, ubfiz, sbfiz, bfi, bfxil
    g \op x0, x1, 7, 41
    \op w2, w1, 3, 9
    .endr
    .irp op, rbit, rev, rev16, clz, mov
    g \op x0, x1
    \op w3, w1
    .endr
    .irp cc, eq, ne, cs, cc, mi, pl, vs, vc, hi, ls, ge, lt, gt, le
    g csel x3, x0, x1, \cc
    b.\cc 1f
    csneg w3, w0, w1, \cc
1:  ccmp x0, x1, 5, \cc
    .endr
    g csinc x0, x1, x2, lt
    csinv w3, w1, w2, hi
    ccmn w1, 3, 10, ne
    g movk x0, 0x1234, lsl 32
    movk w1, 0x8765
    movn w2, 5, lsl 16
    adr x3, forms
    adrp x3, forms
    g extr x0, x1, x2, 13
    extr w3, w1, w2, 0
    lsr x3, x1, 63
    asr w3, w1, 0
    g madd x3, x0, x1, x2
    msub w3, w0, w1, w2
    smaddl x3, w0, w1, x2
    umsubl x3, w0, w1, x2
    smulh x3, x0, x1
    umulh x3, x0, x1
    crc32cx w3, w0, x1
    crc32cb w3, w0, w1
    g cbz w0, 1f
    cbnz x1, 1f
    nop
1:  tbz x2, 63, 1f
    tbnz w0, 3, 1f
    nop
1:  mrs x0, tpidr_el0
    paciasp
    autiasp
    dmb ish
    .irp op, ldrb, ldrsb, ldrh, ldrsh, ldr, strb, strh, str
    g \op w0, [x9, 32]
    and x1, x1, 7
    \op w2, [x9, x1]
    .endr
    g ldrsw x0, [x9, -3]
    ldrsb x1, [x9], 1
    ldrsh x2, [x9, -1]!
    mov w1, -2
    ldr x0, [x9, w1, sxtw 3]
    prfm pldl1keep, [x9]
    ldr x0, forms
    ldrsw x0, forms
    ldr q0, forms
    g stp w0, w1, [x9, 32]
    ldpsw x0, x1, [x9, 28]
    mov x0, x9
    ldp x0, x1, [x0]
    stp x1, x0, [sp, -16]!
    ldp x0, x1, [sp], 16
    .irp op, ldadd, ldclr, ldeor, ldset, ldsmax, ldumin, swp, cas
    g \op x0, x2, [x9]
    \op\()b w1, w2, [x9]
    ldr x3, [x9]
    .endr
    g ldaxr w0, [x9]
    stlxr w3, w1, [x9]
    ldar x0, [x9]
    stlrh w2, [x9]
    ldapr x0, [x9]
    .irp r, b, h, s, d, q
    v str \r\()0, [x9, 32]
    ldr \r\()1, [x9, 32]
    .endr
    v stp d0, d1, [x9, 32]
    ldp s0, s1, [x9, 36]
    mov x0, x9
    st1 {v0.16b, v1.16b}, [x0], 32
    ld1 {v0.8b, v1.8b, v2.8b}, [x9]
    ld1r {v0.8h}, [x0], 2
    ld1 {v1.s}[3], [x9]
    st1 {v1.d}[1], [x9]
    ld1 {v1.b}[11], [x9]
    .irp op, and, bic, orr, orn, eor, bsl, bit, bif
    v \op v0.16b, v1.16b, v2.16b
    .endr
    .irp op, add, sub, mul, cmeq, cmtst, cmhi, cmhs, cmgt, cmge, umax, smin, umaxp, uminp, addp, uzp1, uzp2, zip1, zip2
    v \op v3.16b, v1.16b, v2.16b
    \op v3.2s, v0.2s, v1.2s
    .endr
    .irp op, cmeq, cmgt, cmlt
    v \op v0.8h, v1.8h, 0
    .endr
    .irp op, not, cnt, neg, rev64
    v \op v0.16b, v1.16b
    .endr
    .irp op, shl, ushr, sshr
    v \op v0.4s, v1.4s, 9
    .endr
    v shrn v3.8b, v1.8h, 4
    shrn2 v3.4s, v1.2d, 7
    xtn v3.4h, v2.4s
    ushll v3.8h, v0.8b, 2
    sshll2 v3.2d, v0.4s, 0
    ext v3.16b, v0.16b, v1.16b, 5
    v addv b3, v0.8b
    uaddlv h3, v0.16b
    umaxv s3, v1.4s
    uminv h3, v1.8h
    v dup v3.4s, v0.s[2]
    mov d3, v1.d[1]
    umov w0, v1.h[5]
    smov x1, v1.b[9]
    dup v3.16b, w0
    ins v3.s[1], w1
    ins v3.h[6], v2.h[1]
    v movi v3.4s, 0x5a, lsl 16
    mvni v3.4h, 0x12, lsl 8
    movi v3.2s, 0x34, msl 8
    movi v3.16b, 0x81
    movi v3.2d, 0xff0000ffff00ff00
    orr v0.4s, 0x11, lsl 8
    bic v1.8h, 0xf0
    fmov v3.4s, -0.375
    .irp op, fadd, fsub, fmul, fdiv
    v \op d3, d0, d1
    \op s3, s0, s1
    .endr
    .irp op, fmadd, fmsub, fnmadd, fnmsub
    v \op d3, d0, d1, d2
    .endr
    .irp op, fmov, fabs, fneg, fsqrt, fcmp, scvtf, ucvtf
    v \op d0, d1
    \op s2, s1
    .endr
    v fcmpe d0, 0.0
    fcsel d3, d0, d1, gt
    fccmp s0, s1, 9, le
    fcvt s3, d0
    fcvt d3, s1
    fmov d3, 31.0
    v fmov x0, d0
    fmov x1, v0.d[1]
    fmov s3, w1
    fmov v3.d[1], x0
    scvtf d3, w0
    ucvtf s3, x1
    fcvtzs x0, d1
    fcvtzu w0, s2
    /* These five have no translation. */
    g cls x0, x1
    crc32x w0, w1, x2
    v uabd v0.16b, v1.16b, v2.16b
    frintm d0, d1
    fcvtas x0, d1
    mov x0, x9
    ret

    .section .note.GNU-stack, "", @progbits
