/* Calls an exported model with no heap: the weights stay in flash, and every buffer is static. */
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "keypad.h"

enum { RATE = 8000, SAMPLES = 800 };
static const char keys[] = "123A456B789C*0#D";

static keypad_arena arena;
static float sound[SAMPLES];
static int64_t key[2]; /* the row and the column */

/* A board would read its microphone. This plays the two tones of a key. */
static void listen_to(char pressed) {
    static const float rows[] = {697, 770, 852, 941}, columns[] = {1209, 1336, 1477, 1633};
    const int place = (int)(strchr(keys, pressed) - keys);
    for (int k = 0; k < SAMPLES; k++) {
        const float angle = 6.2831853f * (float)k / RATE;
        sound[k] = sinf(rows[place / 4] * angle) + sinf(columns[place % 4] * angle);
    }
}

static int complain(keypad_status status) {
    const char *text = keypad_status_text(status);
    write(STDERR_FILENO, text, strlen(text));
    return 1;
}

int main(void) {
    for (const char *pressed = "5550123#"; *pressed; pressed++) {
        listen_to(*pressed);
        const keypad_status status = keypad_infer(&arena, sound, key);
        if (status != KEYPAD_OK) return complain(status);
        write(STDOUT_FILENO, &keys[4 * key[0] + key[1]], 1);
    }
    write(STDOUT_FILENO, "\n", 1);
    return 0;
}
