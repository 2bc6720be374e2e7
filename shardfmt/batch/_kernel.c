/* The compiled kernel: it writes one tensor of a batch in a single pass.
 *
 * `kernel.py` describes the work, and does the same with NumPy where this file was not built.
 * Nothing that the caller passes is trusted: every range is checked just before it is used.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

typedef enum { U8, I8, U16, I16, U32, I32, I64, CONSTANT, COUNT } Kind;

/* Where a segment's values come from: an array of integers, a constant, or 0, 1, 2, ... */
typedef struct {
    Kind kind;
    int64_t constant;
    int64_t length;
    int width;
    Py_buffer array; /* Its `obj` is NULL unless it has to be released. */
} Origin;

typedef struct {
    int64_t origin, start, length;
} Segment;

typedef struct {
    Origin out;
    const Origin *origins;
    int64_t origin_count;
    const int64_t *table; /* Each of its lines starts with a segment. */
    int64_t columns, segment_count;
    int has_first;
    int64_t first;
} Work;

#if defined(__GNUC__)
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
/* GCC drops the calls of a function that only prefetches, unless it has inlined them first. */
#define ALWAYS_INLINE __attribute__((always_inline)) inline
#else
#define PREFETCH(address) ((void)(address))
#define ALWAYS_INLINE inline
#endif

/* The loader picks the widest version that the CPU has. Only glibc can do that. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#endif
#endif
#ifndef FOR_EACH_CPU
#define FOR_EACH_CPU
#endif

#define SEGMENTS_AHEAD 12
#define BYTES_AHEAD 4096
#define CACHE_LINE 64
#define STRIDE 32
#define WORTH_A_CALL 256

/* Fewer values take under 0.1 ms. A thread that got the GIL for that time would keep it for up to
 * 5 ms, and the training loop would wait. */
#define WORTH_THE_GIL (1 << 17)

/* A copy, which another thread cannot change between its check and its use. */
static inline Segment segment_at(const Work *work, int64_t number) {
    return *(const volatile Segment *)&work->table[number * work->columns];
}

static inline int is_inside(const Work *work, Segment segment) {
    if (segment.origin < 0 || segment.origin >= work->origin_count || segment.length < 0)
        return 0;
    const Origin *origin = &work->origins[segment.origin];
    return origin->kind >= CONSTANT ||
           (segment.start >= 0 && segment.start <= origin->length - segment.length);
}

static inline const char *address_of(const Origin *origin, Segment segment) {
    return (const char *)origin->array.buf + segment.start * origin->width;
}

/* Shuffled pieces lie all over a window, so each would begin with a wait for memory. */
static ALWAYS_INLINE void fetch_ahead(const Work *work, int64_t number) {
    if (number >= work->segment_count - SEGMENTS_AHEAD)
        return;
    const Segment segment = segment_at(work, number + SEGMENTS_AHEAD);
    if (!is_inside(work, segment) || work->origins[segment.origin].kind >= CONSTANT)
        return;
    const Origin *origin = &work->origins[segment.origin];
    int64_t size = segment.length * origin->width + CACHE_LINE;
    for (int64_t byte = 0; byte < size && byte < BYTES_AHEAD; byte += CACHE_LINE)
        PREFETCH(address_of(origin, segment) + byte);
}

/* Sets `out[i]` to `value`, an expression of `i`, for each `i` in the segment.
 *
 * A loop that ends exactly spends as long on its last few values as on a hundred before them. So
 * where both arrays have `spare` values after the segment, it is written in whole strides, and the
 * next segment overwrites the excess. The strides after the first start on a cache line.
 */
#define WRITE(value)                                                                               \
    if (spare >= STRIDE) {                                                                         \
        int64_t next = STRIDE - (int64_t)((uintptr_t)out % CACHE_LINE / sizeof *out % STRIDE);     \
        for (int64_t at = 0; at < segment.length; at = next, next += STRIDE)                       \
            for (int64_t step = 0, i = at; step < STRIDE; step++, i++)                             \
                out[i] = (value);                                                                  \
    } else {                                                                                       \
        for (int64_t i = 0; i < segment.length; i++)                                               \
            out[i] = (value);                                                                      \
    }

#define COPY(In, Out)                                                                              \
    {                                                                                              \
        const In *restrict values = (const In *)address_of(origin, segment);                       \
        if (spare > origin->length - segment.start - segment.length)                               \
            spare = origin->length - segment.start - segment.length;                               \
        WRITE((Out)values[i])                                                                      \
        break;                                                                                     \
    }

/* Fills the output from segment `number` on. Returns the next segment, or -1 for a bad one. */
#define DEFINE_WRITER(name, Out)                                                                   \
    FOR_EACH_CPU static int64_t name(Out *restrict out, const Work *work, int64_t number) {        \
        for (int64_t room = work->out.length; room > 0; number++) {                                \
            if (number < 0 || number >= work->segment_count)                                       \
                return -1;                                                                         \
            const Segment segment = segment_at(work, number);                                      \
            if (!is_inside(work, segment) || segment.length > room)                                \
                return -1;                                                                         \
            fetch_ahead(work, number);                                                             \
            const Origin *origin = &work->origins[segment.origin];                                 \
            const Out constant = (Out)origin->constant;                                            \
            int64_t spare = room - segment.length;                                                 \
            switch (origin->kind) {                                                                \
            case U8: COPY(uint8_t, Out)                                                            \
            case I8: COPY(int8_t, Out)                                                             \
            case U16: COPY(uint16_t, Out)                                                          \
            case I16: COPY(int16_t, Out)                                                           \
            case U32: COPY(uint32_t, Out)                                                          \
            case I32: COPY(int32_t, Out)                                                           \
            case I64: COPY(int64_t, Out)                                                           \
            case CONSTANT:                                                                         \
                if (constant == 0 && segment.length >= WORTH_A_CALL)                               \
                    memset(out, 0, (size_t)segment.length * sizeof *out);                          \
                else                                                                               \
                    WRITE(constant)                                                                \
                break;                                                                             \
            case COUNT: WRITE((Out)i) break;                                                       \
            }                                                                                      \
            if (work->has_first && segment.length > 0)                                             \
                out[0] = (Out)work->first;                                                         \
            out += segment.length;                                                                 \
            room -= segment.length;                                                                \
        }                                                                                          \
        return number;                                                                             \
    }

DEFINE_WRITER(write_8, uint8_t)
DEFINE_WRITER(write_16, uint16_t)
DEFINE_WRITER(write_32, uint32_t)
DEFINE_WRITER(write_64, uint64_t)

static int open_array(PyObject *object, Origin *origin, int flags) {
    Py_buffer *array = &origin->array;
    if (PyObject_GetBuffer(object, array, flags | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) < 0)
        return -1;
    const char *format = array->format ? array->format : "B";
    Py_ssize_t width = array->itemsize;
    if (strlen(format) != 1 || !strchr("?bBhHiIlLqQ", format[0]) ||
        (width != 1 && width != 2 && width != 4 && width != 8) ||
        (array->len > 0 && (uintptr_t)array->buf % (uintptr_t)width != 0)) {
        PyErr_SetString(PyExc_TypeError, "The kernel takes aligned arrays of native integers.");
        return -1;
    }
    int is_signed = strchr("bhilq", format[0]) != NULL;
    origin->kind = width == 8 ? I64 : (width == 4 ? U32 : width == 2 ? U16 : U8) + is_signed;
    origin->width = (int)width;
    origin->length = array->len / width;
    return 0;
}

static int open_origin(PyObject *object, Origin *origin) {
    if (object == Py_None) {
        origin->kind = COUNT;
        return 0;
    }
    if (PyLong_Check(object)) {
        origin->kind = CONSTANT;
        origin->constant = PyLong_AsLongLong(object);
        return PyErr_Occurred() ? -1 : 0;
    }
    return open_array(object, origin, 0);
}

static void close_origin(Origin *origin) {
    if (origin->array.obj)
        PyBuffer_Release(&origin->array);
}

static PyObject *write_segments(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *out, *given, *segments, *first, *result = NULL;
    long long number;
    if (!PyArg_ParseTuple(arguments, "OO!OLO", &out, &PyTuple_Type, &given, &segments, &number,
                          &first))
        return NULL;

    Work work = {.origin_count = PyTuple_Size(given), .has_first = first != Py_None};
    Origin table = {0}, *origins = PyMem_Calloc((size_t)work.origin_count + 1, sizeof(Origin));
    if (!origins)
        return PyErr_NoMemory();
    if (work.has_first && (work.first = PyLong_AsLongLong(first)) == -1 && PyErr_Occurred())
        goto done;
    if (open_array(out, &work.out, PyBUF_WRITABLE) < 0 || open_array(segments, &table, 0) < 0)
        goto done;
    if (table.kind != I64 || table.array.ndim != 2 || table.array.shape[1] < 3) {
        PyErr_SetString(PyExc_TypeError, "A segment is a line of three 64-bit integers, or more.");
        goto done;
    }
    for (int64_t n = 0; n < work.origin_count; n++)
        if (open_origin(PyTuple_GetItem(given, (Py_ssize_t)n), &origins[n]) < 0)
            goto done;
    work.origins = origins;
    work.table = table.array.buf;
    work.segment_count = table.array.shape[0];
    work.columns = table.array.shape[1];

    PyThreadState *released = work.out.length >= WORTH_THE_GIL ? PyEval_SaveThread() : NULL;
    switch (work.out.width) {
    case 1: number = write_8(work.out.array.buf, &work, number); break;
    case 2: number = write_16(work.out.array.buf, &work, number); break;
    case 4: number = write_32(work.out.array.buf, &work, number); break;
    default: number = write_64(work.out.array.buf, &work, number); break;
    }
    if (released)
        PyEval_RestoreThread(released);

    if (number < 0)
        PyErr_SetString(PyExc_IndexError, "A segment lies outside its array.");
    else
        result = PyLong_FromLongLong(number);
done:
    for (int64_t n = 0; n < work.origin_count; n++)
        close_origin(&origins[n]);
    close_origin(&table);
    close_origin(&work.out);
    PyMem_Free(origins);
    return result;
}

static PyMethodDef methods[] = {
    {"write_segments", write_segments, METH_VARARGS,
     "write_segments(out, origins, segments, number, first)\n--\n\n"
     "Fill `out` with the segments from `number` on, and return the number of the next one."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernel",
    .m_doc = "The compiled kernel. See shardfmt.batch.kernel.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
