#include "bindings/communicator/arguments.h"

#include <algorithm>

namespace aiv::bindings {
namespace {

constexpr const char* kNames[kParameterCount] = {"x",           "send_counts", "recv_counts",  "send_displs",
                                                 "recv_displs", "counts",      "count_matrix", "op",
                                                 "root",        "out",         "async_op"};
PyObject* interned_names[kParameterCount];
PyObject* interned_reductions[static_cast<size_t>(Reduction::None)];

std::string format_value(py::handle value) { return py::repr(value).cast<std::string>().substr(0, 80); }

// Returns the index of `text`, or -1. Python interns identifiers and literals, so the comparison of addresses
// nearly always finds it.
template <typename Candidate>
int find_string(PyObject* text, int candidate_count, Candidate get_candidate) {
  for (int index = 0; index < candidate_count; ++index) {
    if (get_candidate(index) == text) return index;
  }
  for (int index = 0; index < candidate_count && PyUnicode_Check(text); ++index) {
    if (PyUnicode_Compare(get_candidate(index), text) == 0) return index;
  }
  return -1;
}

// Returns a negative number if `value` is negative or overflows. Throws unless it is an integer.
template <typename Name>
long long read_integer(PyObject* value, Name name) {
  py::object index;
  if (!PyLong_CheckExact(value)) [[unlikely]] {
    index = py::reinterpret_steal<py::object>(PyBool_Check(value) ? nullptr : PyNumber_Index(value));
    if (!index) {
      PyErr_Clear();
      throw_bad_type(name(), " must be an integer, not ", format_value(value));
    }
    value = index.ptr();
  }
  int overflow;
  return PyLong_AsLongLongAndOverflow(value, &overflow);
}

// Returns the items of `sequence`, one per rank, as a list or tuple.
py::object get_items(PyObject* sequence, const char* name, uint32_t ranks) {
  auto items = py::reinterpret_borrow<py::object>(sequence);
  if (!PyList_CheckExact(sequence) && !PyTuple_CheckExact(sequence)) [[unlikely]] {
    if (py::hasattr(items, "tolist")) items = items.attr("tolist")();
    if (!PySequence_Check(items.ptr()) || PyUnicode_Check(items.ptr()) || PyBytes_Check(items.ptr())) {
      throw_bad_type(name, " must be a sequence with an entry for each rank, not ", format_value(sequence));
    }
    items = take_reference(PySequence_Tuple(items.ptr()));
  }
  if (const Py_ssize_t size = PySequence_Fast_GET_SIZE(items.ptr()); size != ranks) {
    throw_bad_value(name, " has ", size, " entries, but there are ", ranks, " ranks");
  }
  return items;
}

// Returns false unless `object` is a plain int64 array of this shape whose values are all in range.
bool read_int64_array(PyObject* object, int axes, uint32_t ranks, uint64_t* counts) {
  if (!PyArray_CheckExact(object)) return false;
  auto* const array = reinterpret_cast<PyArrayObject*>(object);
  if (PyArray_TYPE(array) != NPY_INT64 || !PyArray_ISCARRAY_RO(array) || PyArray_NDIM(array) != axes ||
      PyArray_DIM(array, 0) != ranks || PyArray_DIM(array, axes - 1) != ranks) {
    return false;
  }
  const auto* const values = static_cast<const uint64_t*>(PyArray_DATA(array));
  for (size_t index = 0; index < (axes == 1 ? ranks : ranks * ranks); ++index) {
    if ((counts[index] = values[index]) > hccl::kMaxCount) return false;
  }
  return true;
}

void read_count_list(PyObject* sequence, const char* name, uint32_t ranks, uint64_t* counts) {
  if (read_int64_array(sequence, 1, ranks, counts)) return;
  const py::object items = get_items(sequence, name, ranks);
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    // An item's __index__ could shorten the list.
    if (rank >= PySequence_Fast_GET_SIZE(items.ptr())) throw_bad_value(name, " changed while it was read");
    const auto item = py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), rank));
    counts[rank] =
        static_cast<uint64_t>(read_integer(item.ptr(), [&] { return concat(name, "[", rank, "]"); }));
    if (counts[rank] > hccl::kMaxCount) {
      throw_bad_value(name, "[", rank, "] is ", format_value(item), ", but must be from 0 to ",
                      hccl::kMaxCount);
    }
  }
}

void read_count_matrix(PyObject* rows, uint32_t ranks, uint64_t* matrix) {
  if (read_int64_array(rows, 2, ranks, matrix)) return;
  const py::object items = get_items(rows, "count_matrix", ranks);
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    const py::object row = take_reference(PySequence_GetItem(items.ptr(), rank));
    try {
      read_count_list(row.ptr(), "", ranks, matrix + rank * ranks);
    } catch (const Error& error) {
      throw Error(error.kind(), error.code(), concat("count_matrix[", rank, "]", error.what()));
    }
  }
}

}  // namespace

void intern_parameter_names() {
  std::ranges::transform(kNames, interned_names, PyUnicode_InternFromString);
  for (size_t op = 0; op < std::size(interned_reductions); ++op) {
    interned_reductions[op] = PyUnicode_InternFromString(get_name(static_cast<Reduction>(op)));
  }
}

const char* get_name(Parameter parameter) { return kNames[parameter]; }

Arguments match_arguments(const Signature& signature, PyObject* const* values, Py_ssize_t positional_count,
                          PyObject* keywords) {
  if (positional_count > signature.positional_count) {
    throw_bad_type("it takes at most ", int{signature.positional_count}, " positional arguments, but got ",
                   positional_count, "; pass ", kNames[signature.parameters[signature.positional_count]],
                   "= by keyword");
  }
  Arguments arguments{};
  for (Py_ssize_t index = 0; index < positional_count; ++index)
    arguments[signature.parameters[index]] = values[index];
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
    PyObject* const keyword = PyTuple_GET_ITEM(keywords, index);
    const int found = find_string(keyword, signature.parameter_count, [&](int position) {
      return interned_names[signature.parameters[position]];
    });
    if (found < 0) throw_bad_type("it has no argument ", format_value(keyword));
    if (found < positional_count) throw_bad_type("it got two values for ", format_value(keyword));
    arguments[signature.parameters[found]] = values[positional_count + index];
  }
  for (int index = 0; index < signature.parameter_count; ++index) {
    const Parameter parameter = signature.parameters[index];
    if (index < signature.required_count) {
      if (!arguments[parameter]) throw_bad_type("it needs the argument '", kNames[parameter], "'");
    } else if (arguments[parameter] == Py_None && parameter != kOp && parameter != kRoot) {
      arguments[parameter] = nullptr;
    }
  }
  return arguments;
}

void read_counts(PyObject* argument, Parameter parameter, uint32_t ranks, Counts& counts) {
  if (parameter == kCountMatrix) return read_count_matrix(argument, ranks, counts.resize(ranks * ranks));
  read_count_list(argument, kNames[parameter], ranks, counts.resize(ranks));
}

Reduction read_reduction(PyObject* op) {
  const auto find = [](PyObject* text) {
    return find_string(text, std::size(interned_reductions),
                       [](int index) { return interned_reductions[index]; });
  };
  int found = find(op);
  if (found < 0 && PyUnicode_Check(op)) found = find(py::handle(op).attr("lower")().ptr());
  if (found >= 0) return static_cast<Reduction>(found);
  throw Error(PyUnicode_Check(op) ? ErrorKind::BadValue : ErrorKind::BadType, hccl::Result::Para,
              concat("op must be 'sum', 'max', 'min', 'prod' or 'avg', not ", format_value(op)));
}

uint32_t read_root(PyObject* root, uint32_t ranks) {
  const long long value = read_integer(root, [] { return "root"; });
  if (value < 0 || value >= ranks)
    throw_bad_value("root is ", format_value(root), ", but the ranks are 0 to ", ranks - 1);
  return static_cast<uint32_t>(value);
}

}  // namespace aiv::bindings
