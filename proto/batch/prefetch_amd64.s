#include "textflag.h"

// func prefetch(room []byte)
TEXT ·prefetch(SB), NOSPLIT, $0-24
	MOVQ room_base+0(FP), AX
	MOVQ room_len+8(FP), BX

line:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	SUBQ       $64, BX
	JGT        line
	RET
