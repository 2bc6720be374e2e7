/* Best-fit decreasing, compiled. `packing.py` describes the work, and makes the same moves where
 * this file was not built. Plans depend on those moves, so the two must never differ.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define NONE (-1)
#define LARGEST ((int64_t)1 << 40) /* Of any number given, so that none of the sums overflows. */

typedef struct {
    int64_t row, count, each, held;
} Move;

/* Neighbouring rows that hold the same lengths. Those with equal room form a stack. */
typedef struct {
    int64_t row, count, held, below;
} Rows;

typedef struct {
    int64_t room, top;
} Room;

/* A move adds at most one item to each array, so the three grow together. */
typedef struct {
    Move *moves;
    Rows *ranges;
    Room *rooms; /* Sorted. */
    int64_t capacity, move_count, range_count, room_count;
    int64_t width, most, shortest, rows;
} Fit;

static int grow(Fit *fit) {
    size_t capacity = (size_t)(fit->capacity = 2 * fit->capacity + 1024);
    Move *moves = realloc(fit->moves, capacity * sizeof *moves);
    Rows *ranges = realloc(fit->ranges, capacity * sizeof *ranges);
    Room *rooms = realloc(fit->rooms, capacity * sizeof *rooms);
    fit->moves = moves ? moves : fit->moves;
    fit->ranges = ranges ? ranges : fit->ranges;
    fit->rooms = rooms ? rooms : fit->rooms;
    return moves && ranges && rooms;
}

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The place of the first room of at least this size. */
static int64_t tightest(const Fit *fit, int64_t size) {
    int64_t low = 0, high = fit->room_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (fit->rooms[middle].room < size)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void wait_for_more(Fit *fit, int64_t room, Rows rows) {
    int64_t place = tightest(fit, room);
    Room *here = &fit->rooms[place];
    if (place == fit->room_count || here->room != room) {
        memmove(here + 1, here, (size_t)(fit->room_count++ - place) * sizeof *here);
        *here = (Room){room, NONE};
    }
    rows.below = here->top;
    here->top = fit->range_count++;
    fit->ranges[here->top] = rows;
}

/* Places some of the `left` pieces of one length, and returns how many. */
static int64_t move_some(Fit *fit, int64_t length, int64_t left) {
    int64_t place = tightest(fit, length), room = fit->width;
    Move move = {.row = fit->rows};
    if (place == fit->room_count) {
        move.each = least(least(room / length, fit->most), left);
        move.count = left / move.each;
        fit->rows += move.count;
    } else {
        Room *here = &fit->rooms[place];
        Rows *rows = &fit->ranges[here->top];
        room = here->room;
        move.row = rows->row;
        move.held = rows->held;
        move.each = least(least(room / length, fit->most - rows->held), left);
        move.count = least(rows->count, left / move.each);
        rows->row += move.count;
        rows->count -= move.count;
        if (rows->count == 0 && (here->top = rows->below) == NONE)
            memmove(here, here + 1, (size_t)(--fit->room_count - place) * sizeof *here);
    }
    fit->moves[fit->move_count++] = move;
    room -= move.each * length;
    if (room >= fit->shortest && move.held + move.each < fit->most)
        wait_for_more(fit, room, (Rows){move.row, move.count, move.held + move.each, NONE});
    return move.count * move.each;
}

/* `pairs` are a length and a count each. Returns NULL, or the kind of error to raise. */
static PyObject *fill(Fit *fit, const char *pairs, Py_ssize_t size) {
    int64_t pair[2], pieces = 0;
    for (Py_ssize_t at = 0; at + (Py_ssize_t)sizeof pair <= size; at += sizeof pair) {
        memcpy(pair, pairs + at, sizeof pair);
        int64_t length = pair[0], left = pair[1];
        if (length < 1 || length > fit->width || left < 0 || left > LARGEST - pieces)
            return PyExc_ValueError;
        for (pieces += left; left > 0; left -= move_some(fit, length, left))
            if (fit->move_count == fit->capacity && !grow(fit))
                return PyExc_MemoryError;
    }
    return NULL;
}

static PyObject *moves(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *pairs;
    Py_ssize_t size;
    long long width, most, shortest;
    if (!PyArg_ParseTuple(arguments, "y#LLL", &pairs, &size, &width, &most, &shortest))
        return NULL;

    Fit fit = {.width = width, .most = most, .shortest = shortest};
    PyObject *error = PyExc_ValueError, *result = NULL;
    Py_BEGIN_ALLOW_THREADS
    if (most >= 1)
        error = grow(&fit) ? fill(&fit, pairs, size) : PyExc_MemoryError;
    Py_END_ALLOW_THREADS

    if (error)
        PyErr_SetString(error, "These pieces cannot be put in rows.");
    else
        result = Py_BuildValue("Ly#", (long long)fit.rows, (const char *)fit.moves,
                               (Py_ssize_t)((size_t)fit.move_count * sizeof(Move)));
    free(fit.moves);
    free(fit.ranges);
    free(fit.rooms);
    return result;
}

static PyMethodDef methods[] = {
    {"moves", moves, METH_VARARGS,
     "moves(pairs, width, most, shortest)\n--\n\n"
     "The number of rows, and the moves, for pairs of a length and a count, longest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_best_fit",
    .m_doc = "Best-fit decreasing, compiled. See shardfmt.plan.packing.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__best_fit(void) { return PyModuleDef_Init(&definition); }
