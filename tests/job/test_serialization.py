"""`spawn` accepts whatever a script may contain."""

import concurrent.futures
import multiprocessing
import sys
import textwrap

import pytest

LANGUAGE_FEATURES = """
    import abc, collections, contextlib, dataclasses, enum, functools, io, pickle, typing, xml.dom.minidom
    import numpy as np
    import pyhccl_aiv as aiv

    type Pair[T] = tuple[T, T]
    type Tree = int | list[Tree]
    Token = typing.NewType("Token", int)
    Parameters = typing.ParamSpec("Parameters")
    SCALE = 3

    @dataclasses.dataclass(frozen=True, slots=True, order=True)
    class Point[T: int]:
        x: T
        tags: list[str] = dataclasses.field(default_factory=list)
        limit: typing.ClassVar[int] = 9

        def scale(self) -> "Point[T]":
            return dataclasses.replace(self, x=self.x * SCALE)

    class Precision(enum.Enum):
        HALF = (16, "f2")
        SINGLE = (32, "f4")
        FLOAT = (32, "f4")

        def __init__(self, bits, code):
            self.bits, self.code = bits, code

    class Code(bytes, enum.Enum):
        def __new__(cls, value, label):
            member = bytes.__new__(cls, [value])
            member._value_, member.label = value, label
            return member
        OK = (1, "fine")

    class Access(enum.Flag):
        READ = enum.auto()
        WRITE = enum.auto()
        ALL = READ | WRITE

    class Mode(enum.StrEnum):
        FAST = enum.auto()

    class Row(typing.NamedTuple):
        index: int
        weight: float = 0.5

    class Config(typing.TypedDict, total=False):
        size: int

    @typing.runtime_checkable
    class Scalable(typing.Protocol):
        def scale(self): ...

    class Layer(abc.ABC):
        registry = []

        def __init_subclass__(cls, *, name):
            cls.registry.append(name)

        @abc.abstractmethod
        def forward(self): ...

    class Dense(Layer, name="dense"):
        __slots__ = ("width",)

        def __init__(self):
            super().__init__()

        def forward(self):
            return 1

        @functools.cached_property
        def cost(self):
            return 2

    @functools.singledispatch
    def describe(value):
        return "object"

    @describe.register
    def _(value: int):
        return "int"

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @contextlib.contextmanager
    def provide(value):
        yield value

    def swap[T, *Ts, **P](pair: Pair[T], tree: Tree = 0) -> Pair[T]:
        return pair[::-1]

    def create_counter():
        count = 0
        def increment():
            nonlocal count
            count += 1
        return increment, lambda: count

    increment, get_count = create_counter()

    def main(comm, point, precision):
        class Local:
            zeros = np.zeros(2)

        class Sparse(Dense, name="sparse"): ...

        increment()
        assert get_count() == 1 and Local.zeros.size == 2
        assert precision is Precision.HALF and precision.bits == 16 and Precision["FLOAT"].code == "f4"
        assert (Code.OK, Code(1).label) == (b"\\1", "fine") and Mode("fast") == "fast"
        assert Access.READ | Access.WRITE is Access.ALL and Access["ALL"].value == 3
        assert [field.name for field in dataclasses.fields(point)] == ["x", "tags"]
        assert dataclasses.asdict(point) == {"x": 1, "tags": []} and Point[int](0) < point
        assert list(Point.__annotations__) == ["x", "tags", "limit"] and isinstance(point, Scalable)
        assert Row(1)._asdict() == {"index": 1, "weight": 0.5} and Config(size=1) == {"size": 1}
        assert typing.get_type_hints(Config) == {"size": int} and Config.__optional_keys__ == {"size"}
        assert Layer.registry == ["dense", "sparse"] and Dense().cost == 2 and Layer.__abstractmethods__
        assert (describe(1), describe(""), fibonacci(10), Token(4)) == ("int", "object", 55, 4)
        assert swap((1, 2)) == (2, 1) and len(swap.__type_params__) == 3 and Parameters.args
        assert typing.get_args(typing.get_args(Tree.__value__)[1]) == (Tree,) and Pair[int].__args__ == (int,)
        assert xml.dom.minidom.parseString("<a/>").documentElement.tagName == "a"
        assert pickle.loads(pickle.dumps([point, swap, precision])) == [point, swap, precision]
        with provide(comm.rank) as rank:
            return Point(rank).scale(), Access.ALL, Row(rank), Local(), lambda: SCALE

    method = Point.scale
    results = aiv.spawn(main, 2, Point(1), Precision.HALF)
    for rank, (point, access, row, local, get_scale) in enumerate(results):
        assert (point, access, type(row)) == (Point(3 * rank), Access.ALL, Row)
        assert local.zeros.size == 2 and get_scale() == 3
    assert Point.scale is method and Layer.registry == ["dense"] and get_count() == 0
"""

CLASS_LAYOUTS_AND_CYCLES = """
    import ctypes, dataclasses, functools, typing
    import pyhccl_aiv as aiv

    @dataclasses.dataclass(slots=True)
    class Counter:
        count: int = 0

        def add(self, amount):
            self.count += amount
            return self

        increment = functools.partialmethod(add, 1)

    class Header(ctypes.Structure):
        _fields_ = [("size", ctypes.c_int)]

    @dataclasses.dataclass(frozen=True, slots=True)
    class Key:
        index: int

        def get_label(self):
            return "zero" if self == ZERO else LABELS[self]

    class Row(typing.NamedTuple):
        index: int

        def is_first(self):
            return self == FIRST_ROW

    class Base:
        def get_default(self):
            return DEFAULT if isinstance(self, Derived) else None

    class Derived(Base):
        def __getstate__(self):
            return [7]

        def __setstate__(self, state):
            (self.value,) = state

    ZERO, LABELS, FIRST_ROW, DEFAULT = Key(0), {Key(1): "one"}, Row(0), Derived()

    def main(comm):
        assert (Key(0).get_label(), Key(1).get_label()) == ("zero", "one") and Row(0).is_first()
        assert Derived().get_default().value == 7 and Header(3).size == 3
        assert not hasattr(Counter(), "__dict__")
        return Counter().increment()

    assert aiv.spawn(main, 1) == [Counter(1)]
"""

PYTHON_315_FEATURES = """
    lazy import numpy as np
    lazy import xml.dom.minidom, xml.etree.ElementTree
    lazy import absent_package.module
    lazy from absent_package import absent_name
    lazy from datetime import datetime
    lazy from json import absent_function
    import dataclasses, functools, typing
    import pyhccl_aiv as aiv

    if typing.TYPE_CHECKING:
        from pyhccl_aiv import Communicator

    type Group = list[Communicator]
    MISSING = sentinel("MISSING")
    TABLE = frozendict(a=1)

    @dataclasses.dataclass
    class State[T: Communicator = Communicator]:
        comm: Communicator | None
        groups: list[Communicator] = dataclasses.field(default_factory=list)
        following: State | None = None

    class Entry(typing.NamedTuple):
        comm: Communicator

    class Settings(typing.TypedDict):
        comm: Communicator

    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)
        return wrapper

    def get_import_error(function):
        try:
            function()
        except ImportError as error:
            return str(error)

    @decorate
    def main(comm: Communicator, marker=MISSING, group: Group = None) -> State:
        assert marker is MISSING and TABLE["a"] == 1 and datetime(2000, 1, 2).day == 2
        assert xml.dom.minidom.parseString("<a/>") and xml.etree.ElementTree.fromstring("<a/>").tag == "a"
        assert "absent_package" in get_import_error(lambda: absent_package.module)
        assert "absent_package" in get_import_error(lambda: absent_name)
        assert "absent_function" in get_import_error(lambda: absent_function)
        assert Entry(comm).comm is Settings(comm=comm)["comm"] and Group.__name__ == "Group"
        assert main.__wrapped__.__annotations__["comm"] == "Communicator"
        return State(None, [int(comm.all_reduce(np.ones(1))[0])])

    assert aiv.spawn(main, 2) == [State(None, [2])] * 2
"""

PROCESS_POOLS = """
    import concurrent.futures, dataclasses, multiprocessing
    import pyhccl_aiv as aiv

    offset = None

    @dataclasses.dataclass
    class Point:
        x: int

    def set_offset(value):
        global offset
        offset = value

    def shift(point):
        return Point(point.x + offset)

    def main(comm):
        for method in ("fork", "forkserver", "spawn"):
            context = multiprocessing.get_context(method)
            with concurrent.futures.ProcessPoolExecutor(1, context, set_offset, (10,)) as pool:
                assert list(pool.map(shift, [Point(1), Point(2)])) == [Point(11), Point(12)], method
        return offset

    print(aiv.spawn(main, 1))
"""

NATIVE_BASE_CLASSES = """
    import abc
    import torch, torch.distributed as dist
    import pyhccl_aiv as aiv

    class DictStore(dist.Store):
        def __init__(self):
            super().__init__()
            self.values = {}

        def set(self, key, value):
            self.values[key] = value

    class Metaclass(type(dist.Store), abc.ABCMeta): ...
    class AbstractStore(DictStore, metaclass=Metaclass): ...
    class LoggingCommunicator(aiv.Communicator): ...
    class ControlBlock(aiv._native.communicator.ControlBlock): ...

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    class Model(torch.nn.Linear):
        def forward(self, x):
            return Double.apply(super().forward(x))

    def main(comm, model):
        store = AbstractStore()
        dist.PrefixStore("prefix", store).set("key", "value")
        assert issubclass(LoggingCommunicator, type(comm)) and ControlBlock.close
        model(torch.ones(1)).backward()
        torch.save(model, "model.pt")
        return store.values, model.bias.grad.item()

    assert aiv.spawn(main, 1, Model(1, 1)) == [({"prefix/key": b"value"}, 2)]
    assert type(torch.load("model.pt", weights_only=False)) is Model
"""


@pytest.mark.parametrize("prefix", ["", "from __future__ import annotations\n"], ids=["evaluated", "strings"])
def test_language_features_work_on_ranks(run_python, prefix):
    assert run_python(prefix + textwrap.dedent(LANGUAGE_FEATURES)).stderr == ""


def test_slots_and_global_instances_of_classes_work_on_ranks(run_python):
    assert run_python(CLASS_LAYOUTS_AND_CYCLES).stderr == ""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
def test_spawn_works_when_all_imports_are_lazy(run_command):
    source = "import pyhccl_aiv as aiv; print(aiv.spawn(lambda comm: comm.all_gather(b'a').size, 2))"
    assert run_command(sys.executable, "-X", "lazy_imports=all", "-c", source).stdout == "[2, 2]\n"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
def test_deferred_annotations_and_lazy_imports_work_on_ranks(run_python):
    assert run_python(PYTHON_315_FEATURES).stderr == ""


@pytest.mark.parametrize(
    "arguments", [["app/script.py"], ["-m", "app.script"], ["-c"]], ids=["file", "-m", "-c"]
)
def test_process_pools_run_definitions_of_unguarded_main(write_script, run_command, tmp_path, arguments):
    (tmp_path / "app").mkdir()
    source = write_script(PROCESS_POOLS, "app/script.py").read_text()
    result = run_command(sys.executable, *arguments, *([source] if arguments == ["-c"] else []))
    assert result.stdout == "[None]\n"


def square(number):
    return number**2


@pytest.mark.ranks(1)
def test_process_pool_runs_function_of_test_module():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(square, 3).result() == 9


def test_relative_import_works_on_rank_of_module(write_script, run_command, tmp_path):
    (tmp_path / "app").mkdir()
    write_script("VALUE = 7", "app/sibling.py")
    source = """
        import sys
        import pyhccl_aiv as aiv

        def main(comm):
            from .sibling import VALUE
            return VALUE, sys.flags.optimize, sys.flags.dev_mode, "error::UserWarning" in sys.warnoptions

        print(aiv.spawn(main, 1))
    """
    write_script(source, "app/script.py")
    result = run_command(sys.executable, "-OO", "-X", "dev", "-W", "error::UserWarning", "-m", "app.script")
    assert result.stdout == "[(7, 2, True, True)]\n"


def test_classes_with_native_bases_work_on_ranks(run_python):
    run_python(NATIVE_BASE_CLASSES)
