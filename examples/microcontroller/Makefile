# On a real board, its own start-up code and linker script take the place of board.c and board.ld.
CORE = -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16

run: firmware.elf
	qemu-system-arm -M mps2-an386 -display none -semihosting -kernel $<

firmware.elf: firmware.c keypad/libkeypad.a
	arm-none-eabi-gcc $(CORE) -O2 -Wall -Wextra -Ikeypad -nostartfiles --specs=rdimon.specs \
	    -T keypad/board.ld -z noexecstack -o $@ keypad/board.c $^ -lm

.PHONY: run
