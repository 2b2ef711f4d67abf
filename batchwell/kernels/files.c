// Reads records from local files. They are not mapped: a file that shrinks then gives a short read, not a signal.
#define _GNU_SOURCE
#include "kernels.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/select.h>
#include <sys/uio.h>
#include <unistd.h>

// The file in use. One that cannot be held open is kept until another is needed, as neighbours share it.
typedef struct {
    int64_t file;
    int descriptor;
    bool is_held;
} Current;

static void release(Current *current) {
    if (current->descriptor >= 0 && !current->is_held) close(current->descriptor);
}

// Keeps a copy of a descriptor if it falls below the ceiling. They are given out from the lowest, so that bounds the
// open files of the whole process. Where there is room, the low ones are left to others, as select() takes no more.
static void hold(Files files, int64_t file, int descriptor) {
    if (descriptor < 0 || descriptor + 1 >= files.ceiling) return;
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, files.ceiling > 2 * FD_SETSIZE ? FD_SETSIZE : 0);
    int32_t none = -1;
    if (copy >= 0 && (copy >= files.ceiling || !__atomic_compare_exchange_n(&files.descriptors[file], &none, copy, false,
                                                                            __ATOMIC_RELEASE, __ATOMIC_RELAXED)))
        close(copy);
}

static int descriptor_of(Files files, int64_t file, Current *current) {
    if (current->file == file) return current->descriptor;
    release(current);
    *current = (Current){file, __atomic_load_n(&files.descriptors[file], __ATOMIC_ACQUIRE), true};
    if (current->descriptor < 0) {
        current->descriptor = open(files.paths + files.path_starts[file], O_RDONLY | O_CLOEXEC);
        current->is_held = false;
        hold(files, file, current->descriptor);
    }
    return current->descriptor;
}

static bool read_whole(int descriptor, uint8_t *buffer, Place place) {
    for (int64_t done = 0; done < place.size;) {
        ssize_t got = pread(descriptor, buffer + done, (size_t)(place.size - done), (off_t)(place.offset + done));
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        done += got > 0 ? got : 0;
    }
    return true;
}

static bool read_if_cached(int descriptor, uint8_t *buffer, Place place) {
#ifdef RWF_NOWAIT
    struct iovec whole = {buffer, (size_t)place.size};
    return preadv2(descriptor, &whole, 1, (off_t)place.offset, RWF_NOWAIT) == place.size;
#else
    (void)descriptor, (void)buffer, (void)place;
    return false;
#endif
}

// Gives the disk all the records at once, to fetch in parallel.
static void request_all(Files files, const Place *places, size_t count, Current *current) {
#ifdef POSIX_FADV_WILLNEED
    for (size_t i = 0; i < count; i++) {
        Place run = places[i];
        for (; i + 1 < count && places[i + 1].file == run.file && places[i + 1].offset == run.offset + run.size &&
               run.size < 1 << 17;  // Linux may cut a longer request short
             i++)
            run.size += places[i + 1].size;
        for (int64_t done = 0; done < run.size; done += 1 << 17) {
            int64_t size = run.size - done < 1 << 17 ? run.size - done : 1 << 17;
            posix_fadvise(descriptor_of(files, run.file, current), run.offset + done, size, POSIX_FADV_WILLNEED);
        }
    }
#else
    (void)files, (void)places, (void)count, (void)current;
#endif
}

bool append_stored_records(Files files, const Place *places, size_t count, Column *columns, size_t num_columns) {
    int64_t largest = 1;
    for (size_t i = 0; i < count; i++) largest = places[i].size > largest ? places[i].size : largest;
    uint8_t *buffer = malloc((size_t)largest);  // one record at a time, so that it stays in the processor's cache
    Current current = {-1, -1, false};
    bool is_sound = buffer != NULL, has_requested = false;
    for (size_t i = 0; is_sound && i < count; i++) {
        if (has_requested || !read_if_cached(descriptor_of(files, places[i].file, &current), buffer, places[i])) {
            if (!has_requested) request_all(files, places + i, count - i, &current);
            has_requested = true;
            is_sound = read_whole(descriptor_of(files, places[i].file, &current), buffer, places[i]);
        }
        is_sound = is_sound && append_record((Span){buffer, buffer + places[i].size}, columns, num_columns, i);
    }
    release(&current);
    free(buffer);
    return is_sound;
}
#endif
