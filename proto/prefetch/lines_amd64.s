#include "textflag.h"

// func lines(from Address, size int)
TEXT ·lines(SB), NOSPLIT, $0-16
	MOVQ from+0(FP), AX
	MOVQ size+8(FP), BX
	ADDQ AX, BX
	ANDQ $-64, AX

next:
	CMPQ AX, BX
	JAE  done
	PREFETCHT0 (AX)
	ADDQ $64, AX
	JMP  next

done:
	RET
