/* _link.h as Python sees it; _native.pyi says what each function does. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "_link.h"

static PyObject *bind_library(PyObject *module, PyObject *handle)
{
#define FIND(result, name, ...)                                                                    \
    if (!(ucx.name = dlsym(PyLong_AsVoidPtr(handle), #name)))                                      \
        return PyErr_Format(PyExc_OSError, "it has no %s", #name);
    UCX_FUNCTIONS(FIND)
    Py_RETURN_NONE;
}

static PyObject *open_network(PyObject *module, PyObject *args)
{
    int rank, size;
    double patience;
    const char *token;
    Py_ssize_t token_bytes;
    if (!PyArg_ParseTuple(args, "iiy#d", &rank, &size, &token, &token_bytes, &patience))
        return NULL;
    Network *network = calloc(1, sizeof *network + (size_t)size * sizeof(Process));
    if (!network)
        return PyErr_NoMemory();
    network->rank = rank, network->size = size, network->patience = patience;
    memcpy(network->token, token, (size_t)Py_MIN(token_bytes, TOKEN_BYTES));
    char *address;
    size_t nbytes;
    Status status = network_open(network);
    if (status || (status = ucx.ucp_worker_get_address(network->worker, &address, &nbytes)))
        return network_close(network), PyErr_Format(PyExc_OSError, "%s", ucx.ucs_status_string(status));
    PyObject *opened = Py_BuildValue("Ny#", PyLong_FromVoidPtr(network), address, (Py_ssize_t)nbytes);
    ucx.ucp_worker_release_address(network->worker, address);
    return opened;
}

static PyObject *connect_to(PyObject *module, PyObject *args)
{
    unsigned long long network;
    int rank;
    const char *address;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "Kiy#", &network, &rank, &address, &nbytes))
        return NULL;
    network_connect((Network *)network, rank, address);
    Py_RETURN_NONE;
}

static PyObject *close_network(PyObject *module, PyObject *network)
{
    network_close(PyLong_AsVoidPtr(network));
    Py_RETURN_NONE;
}

static PyObject *open_link(PyObject *module, PyObject *args)
{
    unsigned long long network, team, max_message_bytes;
    const int32_t *members;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "KKy#K", &network, &team, &members, &nbytes, &max_message_bytes))
        return NULL;
    void *link = link_open((Network *)network, team, members, (int)(nbytes / 4), (int64_t)max_message_bytes);
    return link ? PyLong_FromVoidPtr(link) : PyErr_NoMemory();
}

static PyObject *close_link(PyObject *module, PyObject *args)
{
    unsigned long long table;
    int has_failed;
    if (!PyArg_ParseTuple(args, "Kp", &table, &has_failed))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    link_close((rmacore_link *)table, has_failed);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *find_interface(PyObject *module, PyObject *args)
{
    const char *wanted;
    struct ifaddrs *all, *each;
    if (!PyArg_ParseTuple(args, "s", &wanted))
        return NULL;
    if (getifaddrs(&all))
        return PyErr_SetFromErrno(PyExc_OSError);
    char text[NI_MAXHOST];
    for (each = all; each; each = each->ifa_next)
        if (each->ifa_addr &&
            !getnameinfo(each->ifa_addr, sizeof(struct sockaddr_in6), text, sizeof text, NULL, 0, NI_NUMERICHOST) &&
            !strcmp(text, wanted))
            break;
    PyObject *name = PyUnicode_FromString(each ? each->ifa_name : "");
    freeifaddrs(all);
    return name;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"bind_library", bind_library, METH_O, NULL},
        {"open_network", open_network, METH_VARARGS, NULL},
        {"connect", connect_to, METH_VARARGS, NULL},
        {"close_network", close_network, METH_O, NULL},
        {"open_link", open_link, METH_VARARGS, NULL},
        {"close_link", close_link, METH_VARARGS, NULL},
        {"find_interface", find_interface, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rmacore_ucx._native",
                                     .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
