"""The tails of detectors, with results planted in them."""

import numpy as np

from offramp import ir
from offramp.deploy.vision.view import View
from offramp.ir import builder as b
from offramp.ir.compose.indexing import top_k
from offramp.tasks.planning import plan_task
from offramp.tasks.scoring import module_runner

WIDTH, HEIGHT, CLASSES, STRIDES = 96, 64, 3, (8, 16, 32)
SIDES = np.array([WIDTH, HEIGHT] * 2)
WHOLE = View.of({}, (WIDTH, HEIGHT), (WIDTH, HEIGHT))
CELLS = np.array([(x, y, s) for s in STRIDES for y, x in np.ndindex(HEIGHT // s, WIDTH // s)])
CENTRES, STEPS = (CELLS[:, :2] + 0.5) * CELLS[:, 2:], CELLS[:, 2:] * 1.0

# The third repeats the first. The second lies on it too, but is of another class. Each is planted in a cell inside it.
BOXES = np.array([[10, 8, 50, 40], [11, 8, 50, 41], [10, 9, 51, 40], [60, 30, 90, 60]], float)
SCORES, KINDS, KEPT, AT = np.array([0.9, 0.8, 0.7, 0.6]), np.array([2, 1, 2, 1]), [0, 1, 3], [39, 28, 103, 125]
CORNERS = np.hstack([CENTRES - STEPS / 2, CENTRES + STEPS / 2])
CHANCES = np.full((len(CELLS), CLASSES), 0.001)
CORNERS[AT], CHANCES[AT, KINDS] = BOXES, SCORES
POINTS = np.random.default_rng(0).uniform([0, 0, 0.1], [WIDTH, HEIGHT, 0.9], (len(CELLS), 5, 3))
ANGLES = np.random.default_rng(1).uniform(0.2, 0.25, (len(CELLS), 1))


def logit(chances):
    return np.log(chances / (1 - chances))


def centred(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def sigmoid(x):
    return b.activate(x, "sigmoid")


def columns(x, start, stop=None):
    return b.slice_axis(x, -1, start, stop)


def swapped(x):
    return b.transpose(x, (0, 2, 1))


class Net:
    """The tail of a network. Its learned layers give what the test plants, which comes in as further inputs."""

    def __init__(self, size=(WIDTH, HEIGHT)):
        self.inputs, self.feed = {}, {}
        self.input("image", np.zeros((1, 3, size[1], size[0]), np.float32))

    def input(self, name, array):
        self.feed[name], self.inputs[name] = array, ir.parameter(ir.TensorType(array.shape, array.dtype.name))
        return self.inputs[name]

    def layer(self, results):
        x, width = self.input(f"layer{len(self.inputs)}", np.float32(results)), results.shape[-1]
        return b.dense(x, ir.constant(np.eye(width), "float32"), ir.constant(np.full(width, -1e-20), "float32"))

    def maps(self, table):
        """A layer for each level, from a row for each cell."""
        return [self.layer(table[CELLS[:, 2] == s].reshape(1, HEIGHT // s, WIDTH // s, -1)) for s in STRIDES]

    def joined(self, table, anchors=1):
        return b.concat([b.reshape(x, (1, -1, table.shape[1] // anchors)) for x in self.maps(table)], 1)

    def scores(self, chances=CHANCES):
        return sigmoid(self.joined(logit(chances)))

    def distances(self):
        means = b.dense(
            b.softmax(b.reshape(self.joined(bins()), (1, -1, 4, 16))), ir.constant([np.arange(16.0)], "float32")
        )
        return b.squeeze(means, 3)

    def corners(self):
        return self.distances() * (STEPS * [-1, -1, 1, 1]) + np.tile(CENTRES, 2)

    def centred(self):
        low, high = (columns(corners := self.corners(), 0, 2), columns(corners, 2))
        return b.concat([(low + high) * 0.5, high - low], 2)

    def points(self, unit=(1, 1)):
        raw = b.reshape(self.joined(raw_points()), (1, -1, 5, 3))
        places = (columns(raw, 0, 2) * 2 + CELLS[:, None, :2]) * (STEPS[:, None] / unit)
        return b.reshape(b.concat([places, sigmoid(columns(raw, 2))], 3), (1, -1, 15))

    def angles(self):
        return (sigmoid(self.joined(logit(ANGLES / np.pi + 0.25))) - 0.25) * np.pi

    def best(self, *parts):
        """The ten best rows, each with its score and class after the first part. The duplicate is left out."""
        scores = self.scores(np.where(np.arange(len(CELLS))[:, None] == AT[2], 0.001, CHANCES))
        best, kinds = b.reduce("max", scores, 2, True), b.cast(b.arg_reduce("max", scores, 2, True), "float32")
        order = top_k(b.reshape(best, (-1,)), 10)[1]
        return b.gather(b.concat([parts[0], best, kinds, *parts[1:]], 2), order, 1)

    def module(self, *outputs):
        values = [
            x if isinstance(x, ir.Value) else ir.constant(x, "float32" if x.dtype.kind == "f" else None)
            for x in outputs
        ]
        names = tuple(f"out{slot}" for slot in range(len(values)))
        function = ir.Function("main", list(self.inputs.values()), values)
        return ir.Module(
            function, tuple(self.inputs), names, defaults={k: v for k, v in self.feed.items() if k[0] == "l"}
        )


def bins():
    """DFL's logits, which share each distance between the two nearest bins."""
    distances = np.abs(CORNERS - np.tile(CENTRES, 2)) / STEPS
    return np.log((1 - np.abs(distances[..., None] - np.arange(16))).clip(1e-12)).reshape(-1, 64)


def raw_points():
    offsets = (POINTS[..., :2] / STEPS[:, None] - CELLS[:, None, :2]) / 2
    return np.dstack([offsets, logit(POINTS[..., 2])]).reshape(-1, 15)


def model(*outputs, size=(WIDTH, HEIGHT)):
    """Each output is a function of a `Net`, which may give several, or else an array."""
    net = Net(size)
    made = [output(net) if callable(output) else output for output in outputs]
    return net.module(*(x for one in made for x in (one if isinstance(one, list) else [one])))


def predict(module, name="detect", view=WHOLE, settings=None, stored=None, **keywords):
    task = plan_task(module, name, settings=stored, **keywords)
    feed = {"image": np.zeros(module.main.params[0].shape, np.float32)} | task.settings(settings or {})
    return task, task.read(module_runner(task.attach(module))(feed), view)


def yolov8(net, *more, unit=1):
    return swapped(b.concat([net.centred() / unit, net.scores(), *more], 2))


def yolov5(net):
    """Each cell has three anchors, of which the second holds what is planted."""
    box, table = centred(CORNERS), np.full((len(CELLS), 3, 8), -9.0)
    offsets = ((box[:, :2] / STEPS - CELLS[:, :2] + 1.5) / 4).clip(0.01, 0.99)
    table[:, 1] = logit(np.hstack([offsets, np.sqrt(box[:, 2:] / 64) / 2, 0.95 + 0 * STEPS, CHANCES / 0.95]))
    x, cells = sigmoid(net.joined(table.reshape(-1, 24), 3)), CELLS.repeat(3, 0)
    sizes = columns(x, 2, 4) * columns(x, 2, 4) * 256
    return b.concat([(columns(x, 0, 2) * 4 - 1.5 + cells[:, :2]) * cells[:, 2:], sizes, columns(x, 4)], 2)


def yolox(net, decoded=False):
    box = centred(CORNERS) / STEPS
    offsets = net.centred() if decoded else net.joined(np.hstack([box[:, :2] - CELLS[:, :2], np.log(box[:, 2:])]))
    return b.concat([offsets, net.scores(0.95 + 0 * STEPS), net.scores(CHANCES / 0.95)], 2)


def yolov7(net):
    rows = b.squeeze(net.best(net.corners()), 0)
    return b.concat(
        [ir.constant(np.zeros((10, 1)), "float32"), columns(rows, 0, 4), columns(rows, 5), columns(rows, 4, 5)], 1
    )


def cut(net, *tables, layout=(0, 3, 1, 2)):
    return [b.transpose(b.concat(maps, 3), layout) for maps in zip(*map(net.maps, tables), strict=True)]


def rockchip(net):
    scores = list(map(sigmoid, cut(net, logit(CHANCES))))
    sums = [b.minimum(b.reduce("sum", x, 1, True), 1) for x in scores]
    return [x for level in zip(cut(net, bins()), scores, sums, strict=True) for x in level]


def ssd(order):
    def outputs(net):
        with ir.originating_from(ir.Origin("post", "TFLite_Detection_PostProcess")):
            rows = net.best(net.corners() / SIDES)
        scores = b.squeeze(columns(rows, 4, 5), 2) + np.eye(10)[5] * 0.01  # past the count
        made = b.gather(rows, [1, 0, 3, 2], 2), b.squeeze(columns(rows, 5), 2), scores, np.array([3.0])
        return [made[at] for at in order]

    return model(outputs)


def postprocessed_detr(net):
    rows, size = net.best(net.corners() / SIDES), b.cast(net.input("size", np.ones((1, 2), "int64")), "float32")
    kinds, scores = (b.squeeze(columns(rows, at, at + 1), 2) for at in (5, 4))
    return [b.cast(kinds, "int64"), columns(rows, 0, 4) * b.concat([size, size], 1), scores]


def queries(net):
    return sigmoid(net.layer(logit(centred(CORNERS[QUERIES] / SIDES))[None]))


QUERIES = [*np.take(AT, KEPT), *range(7)]
WITH_NO_OBJECT = np.log(np.hstack([CHANCES, 1 - CHANCES.sum(1, keepdims=True)]) * 50)
WITH_BACKGROUND = np.log(np.hstack([1 - CHANCES[:, 1:].sum(1, keepdims=True), CHANCES[:, 1:]]))
