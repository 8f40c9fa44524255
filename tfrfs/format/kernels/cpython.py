"""The few calls of CPython's C API by which a kernel makes Python objects. Each object is passed as its address.

They need the GIL. Those that make an object return a new reference, or 0 with an exception set.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

_OBJECT = _ADDRESS = _SIZE = types.intp
_DATA = types.CPointer(types.uint8)

new_int = types.ExternalFunction("PyLong_FromSsize_t", _OBJECT(_SIZE))
new_bytes = types.ExternalFunction("PyBytes_FromStringAndSize", _OBJECT(_ADDRESS, _SIZE))
new_str = types.ExternalFunction("PyUnicode_FromStringAndSize", _OBJECT(_ADDRESS, _SIZE))
bytes_data = types.ExternalFunction("PyBytes_AsString", _DATA(_OBJECT))
bytes_size = types.ExternalFunction("PyBytes_Size", _SIZE(_OBJECT))
bytearray_data = types.ExternalFunction("PyByteArray_AsString", _DATA(_OBJECT))
new_list = types.ExternalFunction("PyList_New", _OBJECT(_SIZE))
call = types.ExternalFunction("PyObject_CallNoArgs", _OBJECT(_OBJECT))
call_with = types.ExternalFunction("PyObject_Vectorcall", _OBJECT(_OBJECT, _ADDRESS, _SIZE, _OBJECT))
append = types.ExternalFunction("PyList_Append", types.intc(_OBJECT, _OBJECT))
set_item = types.ExternalFunction("PyDict_SetItem", types.intc(_OBJECT, _OBJECT, _OBJECT))
retain = types.ExternalFunction("Py_IncRef", types.void(_OBJECT))
release = types.ExternalFunction("Py_DecRef", types.void(_OBJECT))  # It ignores 0.
clear_error = types.ExternalFunction("PyErr_Clear", types.void())


@intrinsic  # type: ignore[untyped-decorator]
def pair(typing: Any, first: Any, second: Any) -> Any:
    """The address of two objects on the stack, as the arguments for `call_with`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = arguments[0].type
        with builder.goto_entry_block():  # Or else each turn of a loop would take more stack.
            slots = builder.alloca(word, 2)
        for place, argument in enumerate(arguments):
            builder.store(argument, builder.gep(slots, [word(place)]))
        return builder.ptrtoint(slots, word)

    return _ADDRESS(_OBJECT, _OBJECT), generate


@intrinsic  # type: ignore[untyped-decorator]
def address(typing: Any, data: Any, position: Any) -> Any:
    """Where `data[position]` is."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(builder.gep(arguments[0], arguments[1:]), arguments[1].type)

    return _ADDRESS(_DATA, _SIZE), generate


@intrinsic  # type: ignore[untyped-decorator]
def array_data(typing: Any, array: Any, item: Any) -> Any:
    """NumPy's `PyArray_DATA`, which follows an array's object header, as a pointer to items of this class."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        field = builder.add(arguments[0], arguments[0].type(object.__basicsize__))
        return builder.load(builder.inttoptr(field, context.get_value_type(signature.return_type).as_pointer()))

    return types.CPointer(item.instance_type)(_OBJECT, item), generate
