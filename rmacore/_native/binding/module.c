/* The extension module and its plain functions; _core.pyi says what each does.
 * They take raw addresses and trust them: the Python side has checked every bound. */
#define RMACORE_IMPORTS_NUMPY
#include "binding.h"

#include "engine/cluster/polling.h"
#include "engine/fetch.h"
#include "engine/reading.h"

/* rmacore/_native/__init__.py refuses an extension built from other sources. */
#define INTERFACE 5

PyTypeObject *flag_type, *storage_type, *region_type;
long python_servers;

static int to_pointer(PyObject *address, void *pointer)
{
    *(void **)pointer = PyLong_AsVoidPtr(address);
    return !PyErr_Occurred();
}

static int to_data(PyObject *array, void *pointer)
{
    if (!PyArray_Check(array)) {
        PyErr_SetString(PyExc_TypeError, "expected a NumPy array");
        return 0;
    }
    *(void **)pointer = PyArray_DATA((PyArrayObject *)array);
    return 1;
}

#define PLACE_FORMAT "O&O&L"
#define PLACE_FIELDS(place) to_pointer, &(place).base, to_data, &(place).code, &(place).start

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *array)
{
    void *data;
    return to_data(array, &data) ? PyLong_FromVoidPtr(data) : NULL;
}

static PyObject *view(PyObject *Py_UNUSED(module), PyObject *args)
{
    static char nothing;
    char *address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "O&n", to_pointer, &address, &nbytes))
        return NULL;
    return PyMemoryView_FromMemory(nbytes ? address : &nothing, nbytes, PyBUF_WRITE);
}

static PyObject *transfer(PyObject *Py_UNUSED(module), PyObject *args)
{
    Transfer job;
    if (!PyArg_ParseTuple(args, PLACE_FORMAT PLACE_FORMAT "LL", PLACE_FIELDS(job.target),
                          PLACE_FIELDS(job.source), &job.nbytes, &job.reduction))
        return NULL;
    transfer_sharing_gil(&job);
    Py_RETURN_NONE;
}

static PyObject *list_runs(PyObject *Py_UNUSED(module), PyObject *args)
{
    /* Only differences of addresses are taken; this base keeps their sums from wrapping. */
    Place place = {AS_POINTER(INT64_C(1) << 62), NULL, 0};
    int64_t nbytes, capacity, *offsets, *lengths;
    if (!PyArg_ParseTuple(args, "O&LLO&O&L", to_data, &place.code, &place.start, &nbytes, to_data,
                          &offsets, to_data, &lengths, &capacity))
        return NULL;
    return PyLong_FromLongLong(form_list_runs(place, nbytes, offsets, lengths, capacity));
}

static PyObject *meets_marks(PyObject *Py_UNUSED(module), PyObject *args)
{
    Place place;
    uint64_t *bits;
    char *origin;
    int shift, mark, test;
    bool met;
    if (!PyArg_ParseTuple(args, PLACE_FORMAT "O&O&ipp", PLACE_FIELDS(place), to_data, &bits,
                          to_pointer, &origin, &shift, &mark, &test))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    met = form_meets_marks(place, bits, origin, shift, mark, test);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(met);
}

static PyObject *load(PyObject *Py_UNUSED(module), PyObject *address)
{
    Counter *word;
    return to_pointer(address, &word) ? PyLong_FromUnsignedLongLong(atomic_load(word)) : NULL;
}

static PyObject *atomic(PyObject *Py_UNUSED(module), PyObject *args)
{
    void *address;
    int width;
    const char *op;
    unsigned long long operand, expected = 0;
    if (!PyArg_ParseTuple(args, "O&isK|K", to_pointer, &address, &width, &op, &operand, &expected))
        return NULL;
    return PyLong_FromUnsignedLongLong(fetch_word(address, width, (FetchOp)*op, operand, expected));
}

static PyObject *atomics(PyObject *Py_UNUSED(module), PyObject *args)
{
    Place target;
    long long nbytes;
    int width;
    const char *op;
    void *values, *expected;
    if (!PyArg_ParseTuple(args, PLACE_FORMAT "LisO&O&", PLACE_FIELDS(target), &nbytes, &width, &op,
                          to_pointer, &values, to_pointer, &expected))
        return NULL;
    SHARING_GIL(nbytes, fetch_elements(target, nbytes, width, (FetchOp)*op, values, expected));
    Py_RETURN_NONE;
}

static PyObject *ring(PyObject *Py_UNUSED(module), PyObject *args)
{
    char *first;
    Py_ssize_t count = 1, step = 0;
    if (!PyArg_ParseTuple(args, "O&|nn", to_pointer, &first, &count, &step))
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        doorbell_ring((Doorbell *)(first + i * step));
    Py_RETURN_NONE;
}

static PyObject *arm(PyObject *Py_UNUSED(module), PyObject *address)
{
    Doorbell *bell;
    return to_pointer(address, &bell) ? PyLong_FromUnsignedLong(doorbell_arm(bell)) : NULL;
}

static PyObject *arm_socket(PyObject *Py_UNUSED(module), PyObject *args)
{
    Doorbell *bell;
    unsigned int name;
    if (!PyArg_ParseTuple(args, "O&I", to_pointer, &bell, &name))
        return NULL;
    doorbell_arm_socket(bell, name);
    Py_RETURN_NONE;
}

static PyObject *sleep_on(PyObject *Py_UNUSED(module), PyObject *args)
{
    Doorbell *bell;
    unsigned int ticket;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&Id", to_pointer, &bell, &ticket, &seconds))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    doorbell_sleep(bell, ticket, longest_sleep(seconds));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *wait_counter(PyObject *Py_UNUSED(module), PyObject *args)
{
    Counter *counter;
    Doorbell *bell;
    unsigned long long value;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&KO&d", to_pointer, &counter, &value, to_pointer, &bell, &seconds))
        return NULL;
    if (python_servers)
        Py_RETURN_FALSE;
    bool reached = wait_briefly(counter, value);
    if (!reached) {
        seconds = one_slice(seconds);
        Py_BEGIN_ALLOW_THREADS
        reached = wait_for_counter(counter, value, bell, seconds);
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(reached);
}

static PyObject *serve(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    bool advanced = false;
    if (any_listed()) {
        Py_BEGIN_ALLOW_THREADS
        advanced = serve_listed();
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(advanced);
}

static PyObject *advances(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    uint64_t count;
    Py_BEGIN_ALLOW_THREADS
    count = count_advances();
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLongLong(count);
}

static PyObject *yield_cpu(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    Py_BEGIN_ALLOW_THREADS
    os_yield();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *link_pause(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyFloat_FromDouble(pause_between_polls());
}

static PyObject *add_python_servers(PyObject *Py_UNUSED(module), PyObject *change)
{
    python_servers += PyLong_AsLong(change);
    Py_RETURN_NONE;
}

static PyObject *set_crowded(PyObject *Py_UNUSED(module), PyObject *crowded)
{
    wait_set_crowded(crowded == Py_True);
    Py_RETURN_NONE;
}

static PyObject *create_memory(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long nbytes;
    if (!PyArg_ParseTuple(args, "L", &nbytes))
        return NULL;
    int descriptor = os_create_memory(nbytes);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

static PyObject *read_word_of(PyObject *Py_UNUSED(module), PyObject *args)
{
    int64_t process;
    uint64_t word;
    OsRuns target = {1, {(int64_t)(uintptr_t)&word}, {sizeof word}}, source = target;
    if (!PyArg_ParseTuple(args, "LL", &process, &source.addresses[0]))
        return NULL;
    if (os_read_process(process, &target, &source) != sizeof word)
        Py_RETURN_NONE;
    return PyLong_FromUnsignedLongLong(word);
}

static PyObject *copy_with_process(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long process, target, source, nbytes;
    int writes;
    if (!PyArg_ParseTuple(args, "LLLLp", &process, &target, &source, &nbytes, &writes))
        return NULL;
    const int64_t run[] = {0, NODE_RUN, nbytes};
    Transfer read = {{AS_POINTER(target), run, 0}, {AS_POINTER(source), run, 0}, nbytes, 0};
    bool copied;
    Py_BEGIN_ALLOW_THREADS
    copied = writes ? os_write_process(process, read.target.base, read.source.base, nbytes) == nbytes
                    : transfer_part_from(process, &read, 0, nbytes);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(copied);
}

static PyObject *count_mappings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromLong(live_mappings);
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, NULL},
    {"view", view, METH_VARARGS, NULL},
    {"transfer", transfer, METH_VARARGS, NULL},
    {"list_runs", list_runs, METH_VARARGS, NULL},
    {"meets_marks", meets_marks, METH_VARARGS, NULL},
    {"load", load, METH_O, NULL},
    {"atomic", atomic, METH_VARARGS, NULL},
    {"atomics", atomics, METH_VARARGS, NULL},
    {"ring", ring, METH_VARARGS, NULL},
    {"arm", arm, METH_O, NULL},
    {"arm_socket", arm_socket, METH_VARARGS, NULL},
    {"sleep_on", sleep_on, METH_VARARGS, NULL},
    {"wait_counter", wait_counter, METH_VARARGS, NULL},
    {"serve", serve, METH_NOARGS, NULL},
    {"count_advances", advances, METH_NOARGS, NULL},
    {"yield_cpu", yield_cpu, METH_NOARGS, NULL},
    {"link_pause", link_pause, METH_NOARGS, NULL},
    {"add_python_servers", add_python_servers, METH_O, NULL},
    {"set_crowded", set_crowded, METH_O, NULL},
    {"make_record", make_record, METH_VARARGS, NULL},
    {"merge_records", AS_METHOD(merge_records), METH_FASTCALL, NULL},
    {"allreduce_record", AS_METHOD(allreduce_record), METH_FASTCALL, NULL},
    {"allreduce_result", AS_METHOD(allreduce_result), METH_FASTCALL, NULL},
    {"read_word_of", read_word_of, METH_VARARGS, NULL},
    {"fill_holes", fill_holes, METH_VARARGS, NULL},
    {"copy_with_process", copy_with_process, METH_VARARGS, NULL},
    {"count_mappings", count_mappings, METH_NOARGS, NULL},
    {"watch_system_exit", watch_system_exit, METH_O, NULL},
    {"create_memory", create_memory, METH_VARARGS, NULL},
    {0},
};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static bool intern_all(PyObject **names, const char *const *texts)
{
    for (; *texts; texts++)
        if (!(*names++ = PyUnicode_InternFromString(*texts)))
            return false;
    return true;
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "rmacore._native._core", .m_size = -1,
        .m_methods = functions};
    import_array();
    PyObject *module = PyModule_Create(&definition);
    bool ready =
        module && (flag_type = add_type(module, &flag_spec)) &&
        (storage_type = add_type(module, &storage_spec)) &&
        (region_type = add_type(module, &region_spec)) && add_type(module, &mapping_spec) &&
        add_type(module, &program_spec) && add_type(module, &mailboxes_spec) &&
        add_type(module, &router_spec) && add_type(module, &messenger_spec) &&
        add_type(module, &link_lock_spec) && add_type(module, &schedule_spec) &&
        add_type(module, &buffers_spec) && add_type(module, &calls_spec) &&
        add_type(module, &team_spec) && PyModule_AddIntMacro(module, INTERFACE) == 0 &&
        intern_all(flag_wait_names, (const char *[]){"n", "timeout", "stream", NULL}) &&
        intern_all(region_get_names, (const char *[]){"out", "flag", "local_flag", "stream", NULL}) &&
        intern_all(region_accumulate_names,
                   (const char *[]){"source", "op", "flag", "local_flag", "stream", "atomic", NULL}) &&
        intern_all(team_allreduce_names, (const char *[]){"value", "op", "out", NULL}) &&
        intern_all(region_fetch_names, (const char *[]){"n", "expected", "new", NULL}) &&
        intern_all(region_put_names, (const char *[]){"source", "flag", "local_flag", "stream", NULL});
    if (!ready)
        Py_CLEAR(module);
    return module;
}
