/* Argument handling for the methods that try a fast path and otherwise hand over to Python. */
#include "binding.h"

bool parse_quickly(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                   PyObject *const *names, Py_ssize_t total, PyObject **values)
{
    if (count != 1)
        return false;
    values[0] = args[0];
    for (Py_ssize_t i = 1; i < total; i++)
        values[i] = Py_None;
    for (Py_ssize_t given = keywords ? PyTuple_Size(keywords) : 0; given--;) {
        PyObject *name = PyTuple_GetItem(keywords, given);
        Py_ssize_t i = 1;
        while (i < total && names[i] != name)
            i++;
        if (i == total)
            return false;
        values[i] = args[count + given];
    }
    return true;
}

PyObject *fall_back(PyObject *self, const char *name, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords)
{
    PyObject *method = PyObject_GetAttrString(self, name), *result = NULL;
    PyObject *positional = method ? PyTuple_New(count) : NULL;
    PyObject *named = positional ? PyDict_New() : NULL;
    bool built = named != NULL;
    for (Py_ssize_t i = 0; built && i < count; i++)
        built = PyTuple_SetItem(positional, i, Py_NewRef(args[i])) == 0;
    for (Py_ssize_t i = 0; built && keywords && i < PyTuple_Size(keywords); i++)
        built = PyDict_SetItem(named, PyTuple_GetItem(keywords, i), args[count + i]) == 0;
    if (built)
        result = PyObject_Call(method, positional, named);
    Py_XDECREF(named);
    Py_XDECREF(positional);
    Py_XDECREF(method);
    return result;
}

void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
