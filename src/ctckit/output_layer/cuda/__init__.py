"""Launches an output layer's CUDA kernels, with cuBLAS for its products."""

from ctckit.output_layer.options import JOINT_ACTIVATIONS, Layer
from ctckit.output_layer.tiling import CLASSES_ALIGNED, ROWS_ALIGNED, Tiling
from ctckit.runtime.arrays import FLOAT_BYTES, Matrix
from ctckit.runtime.cuda.cublas import Products
from ctckit.runtime.cuda.gpu import Gpu, MappedMatrix
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program, RowReading, row_constants
from ctckit.runtime.sizes import Int, ceil_div, larger, round_up, smaller, where
from ctckit.runtime.steps import Steps

# One job serves all the kernels, and most of its fields are set as the work reaches them.
_OPTIONAL = """
    width normalize input_lengths target_lengths labels label_starts label_stride label_count
    own_labels own_lengths picked block_counts block_nodes with_coefficients
    first_row tile_rows first_class chunk_outputs chunk_width hidden logits chunk_bias parts
    hidden_slopes has_wide_slopes bias_sums bias_sum_rows upstream upstream_stride encoder_sums predictor_sums
    encoder_gradient gradient_sequence_stride gradient_frame_stride bias_gradient
    source source_rows source_columns source_stride target target_rows target_columns
"""
PROGRAM = Program(__file__, "output_layer.cu", _OPTIONAL)
FUSED = Program(__file__, "fused.cu", _OPTIONAL)
CLUSTER = 2
_THREADS = 256
_WARPS = 8
_SHARED_BYTES = 14 << 10
_VECTOR_BYTES = 16
_UNITS_ALIGNED = 8  # tensor cores need this of a product's rows
_MOST_LISTING_BLOCKS = 1024  # each adds up the counts of those before it
_BIAS_COLUMNS = 8  # of a block of finish_bias
_LINE_BLOCKS = 16  # for each multiprocessor, in sum_hidden_slopes
_FUSED_THREADS = 384
_FUSED_HELPERS = 3
_FUSED_CLASSES = 256
_FUSED_SHARED_BYTES = 220 << 10
_FEWEST_FUSED_CTC_CLASSES = 2048  # with fewer, the labels crowd each block of classes, whose picks are taken one by one


def can_fuse(gpu: Gpu, layer: Layer) -> bool:
    has_enough_classes = layer.is_joint or layer.classes >= _FEWEST_FUSED_CTC_CLASSES
    is_in_halves = FLOAT_BYTES[layer.dtype] == 2 and layer.units % _UNITS_ALIGNED == 0
    return gpu.capability == 90 and is_in_halves and has_enough_classes


def fused_constants(layer: Layer) -> Constants:
    return (
        ("DTYPE", layer.dtype),
        ("JOINT", layer.is_joint),
        ("CLUSTER", CLUSTER),
        ("SHARED_BYTES", _FUSED_SHARED_BYTES),
    )


def constants(layer: Layer) -> Constants:
    own = {
        "JOINT": layer.is_joint,
        "JOINT_ACTIVATION": max(layer.activation, 0),
        # The hardware's tanh is eight times as exact as bfloat16. A sigmoid made of it is not, near 0.
        "TENSOR_CORE_GRADE": layer.dtype == "bfloat16" and layer.activation == JOINT_ACTIVATIONS.index("tanh"),
        "HAS_DROPOUT": layer.has_dropout,
        "SHARED_BYTES": _SHARED_BYTES,
    }
    return *row_constants(layer.dtype, RowReading(group=WARP, unroll=5)), *own.items()


class Launcher:
    """Writes the stages of a pass into a plan. plan.py calls them in order, and sets each chunk's and tile's fields."""

    def __init__(self, steps: Steps, gpu: Gpu, job: dict[str, Int], layer: Layer, tiling: Tiling) -> None:
        self.steps = steps
        self.job = job
        self.tiling = tiling
        self._gpu = gpu
        self._layer = layer
        self._constants = constants(layer)
        self._products = Products(steps, gpu, job["blas"], layer.dtype, layer.allow_tf32)
        self._bytes = FLOAT_BYTES[layer.dtype]
        self._real_bytes = FLOAT_BYTES[layer.real]
        self._units = job["hidden_stride"] = round_up(layer.units, _UNITS_ALIGNED)
        self._of_weight = False
        self._stores_logits = not layer.is_fused

    def choose_classes(self) -> None:
        self._launch("choose_classes", self.job["sequences"])

    def list_nodes(self, with_coefficients: bool) -> None:
        nodes = larger(self.job["sequences"] * self.job["frames"] * self.job["columns"], 1)
        block_nodes = round_up(ceil_div(nodes, _MOST_LISTING_BLOCKS), _THREADS)
        fields = self.steps.scratch({"block_counts": 4 * _MOST_LISTING_BLOCKS})
        fields |= {"block_nodes": block_nodes, "with_coefficients": with_coefficients}
        for kernel in ("count_nodes", "list_nodes"):
            self._launch(kernel, ceil_div(nodes, block_nodes), **fields)

    def listed_rows(self, may_wait: Int) -> Int:
        """Returns the list's length, or else its bound. cuBLAS must be told its sizes, so the host must wait for them.

        That pays only for a joint of several tiles.
        """
        most = self.job["most_rows"]
        if not self._layer.is_joint:
            return most
        waiting_pays = may_wait * (most > self.tiling.rows)
        count = self._gpu.fetch(self.steps, self.job["count"], otherwise=most, is_wanted=waiting_pays)
        return smaller(count, most)

    def allocate_for_forward(self) -> None:
        rows, classes = self.tiling.rows, self.tiling.classes
        parts = {"hidden": self._bytes * rows * self._units}
        if self._stores_logits:
            parts |= {"logits": self._bytes * rows * classes, "chunk_bias": self._bytes * classes}
            parts["chunk_weight"] = self._bytes * classes * self._units * self._may_pad_weight()
        else:
            parts["parts"] = 2 * self._real_bytes * rows * ceil_div(classes, _FUSED_CLASSES)
        self.job |= self.steps.scratch(parts)

    def allocate_for_backward(self, of_weight: bool) -> None:
        self._stores_logits = True
        self.allocate_for_forward()
        job = self.job
        rows, classes, is_by_classes = self.tiling
        self._of_weight = of_weight
        job["has_wide_slopes"] = is_by_classes
        job["bias_sum_rows"] = rows // ROWS_ALIGNED
        job["bias_sum_rows"] *= _FUSED_HELPERS if self._layer.is_fused else 1
        parts = {
            "hidden_slopes": rows * self._units * where(is_by_classes, self._real_bytes, self._bytes),
            "weight_sums": self._real_bytes * classes * self._units * of_weight,
            "bias_sums": self._real_bytes * job["bias_sum_rows"] * classes,
        }
        sums_bytes = self._real_bytes * job["sequences"] * self._units
        inputs = {"encoder_sums": sums_bytes * job["frames"], "predictor_sums": sums_bytes * job["columns"]}
        job |= self.steps.scratch(parts | inputs if self._layer.is_joint else parts)
        if not self._layer.is_joint:
            inputs = {"encoder_gradient": self._bytes * job["sequences"] * job["frames"] * job["units"]}
        for name, size in inputs.items():
            self._gpu.clear(self.steps, job[name], size)

    def prepare_weight(self) -> None:
        """Makes a chunk of the weight ready. It is read where it lies, unless it needs padding."""
        job = self.job
        given = job["weight"] + self._bytes * job["units"] * job["first_class"]
        self._given_weight = Matrix(given, job["units"])
        if not self._stores_logits:
            return
        self._is_padded = larger(job["chunk_outputs"] < job["chunk_width"], self._units > self._layer.units)
        with self.steps.when(self._is_padded):
            self._copy(
                "copy_scores",
                self._given_weight,
                source_rows=job["chunk_outputs"],
                target=job["chunk_weight"],
                target_rows=job["chunk_width"],
                target_columns=self._units,
            )
        self._weight = Matrix(where(self._is_padded, job["chunk_weight"], given), self._units)
        if not self._layer.is_fused:
            self._launch("pad_bias", ceil_div(job["chunk_width"], _THREADS))

    def make_hidden(self) -> None:
        self._launch("make_hidden", self.job["tile_rows"] // _WARPS)

    def read_logits(self) -> None:
        rows = self.job["tile_rows"]
        if self._layer.is_fused:
            self._launch_fused("fused_read")
            self._launch("merge_softmax", ceil_div(rows, _THREADS if self._layer.is_joint else _WARPS))
        else:
            self._make_logits()
            self._launch("read_logits", rows // _WARPS)

    def begin_chunks_gradient(self) -> None:
        job = self.job
        self._gpu.clear(self.steps, job["bias_sums"], self._real_bytes * job["bias_sum_rows"] * job["chunk_width"])

    def make_slopes(self) -> None:
        if self._layer.is_fused:
            self._launch_fused("fused_slopes")
            return
        self._make_logits()
        strips = ceil_div(self.job["chunk_width"] * self._bytes, WARP * _VECTOR_BYTES)
        self._launch("make_slopes", self.job["tile_rows"] // ROWS_ALIGNED * strips)

    def multiply_slopes(self) -> None:
        job = self.job
        multiply = self._products.multiply
        when = self.steps.when
        rows = job["tile_rows"]
        width = job["chunk_width"]
        is_by_classes = self.tiling.is_by_classes
        slopes = Matrix(job["logits"], width)
        hidden = Matrix(job["hidden"], self._units)
        if self._of_weight:
            sizes = width, self._units, rows
            with when(self._needs_no_sums()):
                multiply(Matrix(self._weight_gradient(), self._units), slopes.T, hidden, sizes)
            with when(1 - self._needs_no_sums()):
                multiply(
                    Matrix(job["weight_sums"], self._units),
                    slopes.T,
                    hidden,
                    sizes,
                    add=job["first_row"] > 0,
                    wide=True,
                )

        # This comes last, so that what is read next is still in the L2.
        hidden_slopes = Matrix(job["hidden_slopes"], self._units)
        sizes = (rows, self._units, width)
        with when(is_by_classes):
            multiply(hidden_slopes, slopes, self._weight, sizes, add=job["first_class"] > 0, wide=True)
        with when(1 - is_by_classes):
            multiply(hidden_slopes, slopes, self._weight, sizes)

    def hand_back_hidden_slopes(self) -> None:
        if self._layer.is_joint:
            self._launch("sum_hidden_slopes", _LINE_BLOCKS * self._gpu.multiprocessors)
        else:
            self._launch("scatter_hidden_slopes", self.job["tile_rows"] // _WARPS)

    def finish_chunks_gradient(self) -> None:
        if self._of_weight:
            self._launch("finish_bias", ceil_div(self.job["chunk_outputs"], _BIAS_COLUMNS))
            with self.steps.when(1 - self._needs_no_sums()):
                self._narrow(self._weight_gradient(), self.job["weight_sums"], self.job["chunk_outputs"])

    def finish_inputs_gradients(self) -> None:
        job = self.job
        if self._layer.is_joint:
            self._narrow(job["encoder_gradient"], job["encoder_sums"], job["sequences"] * job["frames"])
            self._narrow(job["predictor_gradient"], job["predictor_sums"], job["sequences"] * job["columns"])

    def _may_pad_weight(self) -> bool:
        return self._layer.outputs % CLASSES_ALIGNED > 0 or self._units > self._layer.units

    def _needs_no_sums(self) -> Int:
        """Says whether one product gives a chunk's whole gradient, in its final form."""
        return self.tiling.is_by_classes * (1 - self._is_padded)

    def _weight_gradient(self) -> Int:
        return self.job["weight_gradient"] + self._bytes * self.job["units"] * self.job["first_class"]

    def _make_logits(self) -> None:
        job = self.job
        logits = Matrix(job["logits"], job["chunk_width"])
        hidden = Matrix(job["hidden"], self._units)
        self._products.multiply(logits, hidden, self._weight.T, (job["tile_rows"], job["chunk_width"], self._units))

    def _launch_fused(self, kernel: str) -> None:
        job, gpu = self.job, self._gpu
        hidden = MappedMatrix(Matrix(job["hidden"], self._units), job["tile_rows"], job["units"])
        weight = MappedMatrix(self._given_weight, job["chunk_outputs"], job["units"])
        maps = gpu.tensor_maps(self.steps, ROWS_ALIGNED, hidden, weight)
        tasks = ceil_div(job["tile_rows"], CLUSTER * ROWS_ALIGNED) * ceil_div(job["chunk_outputs"], _FUSED_CLASSES)
        blocks = CLUSTER * smaller(tasks, gpu.multiprocessors // CLUSTER)
        launch = Launch(kernel, blocks, _FUSED_THREADS, _FUSED_SHARED_BYTES, CLUSTER)
        gpu.launch(self.steps, FUSED, fused_constants(self._layer), job, launch, maps=maps)

    def _narrow(self, target: Int, sums: Int, rows: Int) -> None:
        """Copies padded rows of sums into a gradient of the layer's dtype."""
        source = Matrix(sums, self._units)
        self._copy(
            "copy_reals", source, source_rows=rows, target=target, target_rows=rows, target_columns=self.job["units"]
        )

    def _copy(
        self, kernel: str, source: Matrix, *, source_rows: Int, target: Int, target_rows: Int, target_columns: Int
    ) -> None:
        """Copies rows of the layer's units. What the source lacks of the target's size is 0."""
        self._launch(
            kernel,
            ceil_div(target_rows, _WARPS),
            source=source.address,
            source_stride=source.row_stride,
            source_rows=source_rows,
            source_columns=self.job["units"],
            target=target,
            target_rows=target_rows,
            target_columns=target_columns,
        )

    def _launch(self, kernel: str, blocks: Int, **fields: Int) -> None:
        launch = Launch(kernel, blocks, _THREADS, _SHARED_BYTES)
        self._gpu.launch(self.steps, PROGRAM, self._constants, self.job, launch, **fields)
