/* What the methods that try a fast path, and otherwise hand over to Python, have in common. */
#include "binding.h"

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

void tell_of_error(PyObject *self, const char *name)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *result = PyObject_CallMethod(self, name, "(O)", error);
    if (result) {
        PyErr_Restore(type, error, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
    Py_XDECREF(result);
}

void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}
