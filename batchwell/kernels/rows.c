// Copies one sequence of rows into a batch, converting and padding it on the way.
#include "kernels.h"

static void standardize(float *target, const float *source, size_t length, size_t width, const float *numbers) {
    const float *means = numbers, *deviations = numbers + width;
    for (; length--; target += width, source += width)
        for (size_t i = 0; i < width; i++) target[i] = (source[i] - means[i]) / deviations[i];
}

void fill_memory(uint8_t *target, size_t size, Span fill, bool streams) {
    bool is_zero = true;
    for (const uint8_t *byte = fill.at; byte < fill.end; byte++) is_zero = is_zero && !*byte;
    if (is_zero && streams) {
        cpu.stream_zeros(target, size);
    } else if (is_zero) {
        memset(target, 0, size);
    } else if (size) {
        memcpy(target, fill.at, span_size(fill));
        for (size_t done = span_size(fill); done < size; done *= 2)
            memcpy(target + done, target, done < size - done ? done : size - done);
    }
}

void copy_sequence(const RowCopy *copy, uint8_t *target, const uint8_t *source, size_t length, size_t room) {
    size_t size = length * copy->target_row_bytes;
    if (copy->kind == STANDARDIZE)
        standardize((float *)target, (const float *)source, length, copy->width, copy->numbers);
    else if (copy->kind == DEQUANTIZE)
        cpu.dequantize((float *)target, source, length * copy->width, copy->numbers[0], copy->numbers[1], copy->streams);
    else if (copy->streams)
        cpu.stream_bytes(target, source, size);
    else
        memcpy(target, source, size);
    fill_memory(target + size, (room - length) * copy->target_row_bytes, copy->fill, copy->streams);
}
