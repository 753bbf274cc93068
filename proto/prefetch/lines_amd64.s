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

	// PREFETCHW (AX), which the assembler has no name for.
	BYTE $0x0F; BYTE $0x0D; BYTE $0x08
	ADDQ $64, AX
	JMP  next

done:
	RET
