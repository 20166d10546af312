/* Shows the code of a SystemExit that ends Python 3.11. Later versions have sys.monitoring for
 * that, so this file relies only on internals that no longer change.
 *
 * Python reads the `code` of an uncaught SystemExit with no frame running, and nothing else does.
 * Both patches here leave what a program can observe as it was. */
#include "binding.h"

/* The start of a built-in function's object. */
typedef struct {
    PyObject_HEAD
    PyMethodDef *definition;
} BuiltinFunction;

typedef PyObject *(*FastFunction)(PyObject *, PyObject *const *, Py_ssize_t);

static PyObject *listener, *code_member;
static FastFunction original_exit;

static PyObject *get_code(PyObject *error, void *Py_UNUSED(closure))
{
    bool uncaught = !PyEval_GetFrame();
    PyObject *code = PyObject_CallMethod(code_member, "__get__", "(O)", error);
    if (code && uncaught) {
        Py_XDECREF(PyObject_CallFunctionObjArgs(listener, code, NULL));
        PyErr_Clear();
    }
    return code;
}

static int set_code(PyObject *error, PyObject *code, void *Py_UNUSED(closure))
{
    descrsetfunc set = (descrsetfunc)PyType_GetSlot(Py_TYPE(code_member), Py_tp_descr_set);
    return set(code_member, error, code);
}

static bool patch_code(void)
{
    static PyGetSetDef definition = {"code", get_code, set_code, "exception code", NULL};
    PyTypeObject *type = (PyTypeObject *)PyExc_SystemExit;
    PyObject *attributes = PyObject_GenericGetDict(PyExc_SystemExit, NULL);
    PyObject *descriptor = attributes ? PyDescr_NewGetSet(type, &definition) : NULL;
    code_member = descriptor ? PyMapping_GetItemString(attributes, "code") : NULL;
    bool patched = code_member && PyDict_SetItemString(attributes, "code", descriptor) == 0;
    PyType_Modified(type);
    Py_XDECREF(attributes);
    Py_XDECREF(descriptor);
    return patched;
}

/* sys.exit raises a bare code, from which Python makes an exception only for a handler. */
static PyObject *exit_with_exception(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    PyObject *type, *error, *traceback;
    original_exit(module, args, count);
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyErr_Restore(type, error, traceback);
    return NULL;
}

/* In place, because `sys.exit(main())` has found the function before main imports rmacore. */
static void patch_sys_exit(void)
{
    static PyMethodDef definition;
    PyObject *function = PySys_GetObject("exit");
    if (!function || !PyCFunction_Check(function) || PyCFunction_GetFlags(function) != METH_FASTCALL)
        return;
    definition = *((BuiltinFunction *)function)->definition;
    original_exit = (FastFunction)(void (*)(void))definition.ml_meth;
    definition.ml_meth = AS_METHOD(exit_with_exception);
    ((BuiltinFunction *)function)->definition = &definition;
}

PyObject *watch_system_exit(PyObject *Py_UNUSED(module), PyObject *callback)
{
    if (listener || Py_Version >= 0x030C0000)
        return PyErr_Format(PyExc_RuntimeError, "this is for Python 3.11, and for one listener");
    listener = Py_NewRef(callback);
    if (!patch_code())
        return NULL;
    patch_sys_exit();
    Py_RETURN_NONE;
}
