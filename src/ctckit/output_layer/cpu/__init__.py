"""Launches an output layer's CPU kernels. Its tiles are float32 or float64, whatever the inputs are."""

from ctckit.output_layer.cpu import hidden, listing, logits
from ctckit.output_layer.cpu.job import TASK_ROWS
from ctckit.output_layer.options import Layer
from ctckit.output_layer.tiling import CLASSES_ALIGNED, Tiling
from ctckit.runtime.arrays import FLOAT_BYTES, Matrix
from ctckit.runtime.cpu.kernel import Kernel, workers_for
from ctckit.runtime.cpu.products import Products, clear
from ctckit.runtime.sizes import Int, Job, ceil_div, larger, round_up, smaller
from ctckit.runtime.steps import Steps
from ctckit.runtime.target import LANES

_ROW_PADDING = 16  # rows that are a power of two apart would share a few lines of the cache


class Launcher:
    """Writes the layer's CPU steps into a plan.

    plan.py calls its methods in order, and sets the job's fields for each chunk and tile.
    """

    def __init__(self, steps: Steps, job: dict[str, Int], layer: Layer, tiling: Tiling) -> None:
        self.steps = steps
        self.job = job
        self.tiling = tiling
        self._layer = layer
        self._products = Products(steps, layer.dtype)
        self._bytes = FLOAT_BYTES[layer.real]
        self._units = round_up(layer.units, CLASSES_ALIGNED)  # whole panels
        job |= {"activation": layer.activation, "is_joint": layer.is_joint}
        job |= {"hidden_stride": self._units + _ROW_PADDING, "logits_stride": tiling.classes + _ROW_PADDING}
        self._is_backward = False
        self._of_weight = False

    def choose_classes(self) -> None:
        """Does nothing, since on the CPU `list_nodes` chooses them."""

    def list_nodes(self, with_coefficients: bool) -> None:
        """Lists the nodes that are in use, or only those of them that have a coefficient."""
        self._launch(listing.list_nodes, tasks=1, nanoseconds=0, fields={"with_coefficients": with_coefficients})

    def listed_rows(self, may_wait: Int) -> Int:
        """Returns the length of the list. On the CPU there is nothing to wait for."""
        return smaller(self.steps.load(self.job["count"]), self.job["most_rows"])

    def allocate_for_forward(self) -> None:
        """Takes scratch memory for a tile's hidden values and logits, and for the product between them."""
        job = self.job
        rows = self.tiling.rows
        classes = self.tiling.classes
        job |= self._reals({"hidden": rows * job["hidden_stride"], "logits": rows * job["logits_stride"]})
        self._weight_by_class = self._products.room_for(self._layer.units, classes)
        depth = larger(classes, self._units) if self._is_backward else self._units
        self._room = self._products.room_for_left(rows, depth)

    def allocate_for_backward(self, of_weight: bool) -> None:
        """Takes the forward pass's scratch memory, and that for the slopes and the gradients' sums."""
        job = self.job
        rows = self.tiling.rows
        classes = self.tiling.classes
        stride = job["hidden_stride"]
        self._is_backward = True
        self._of_weight = of_weight
        self.allocate_for_forward()
        self._weight_by_unit = self._products.room_for(classes, self._units)
        self._packed_hidden = self._products.room_for(rows if of_weight else 0, self._units)
        job["bias_sum_rows"] = rows // TASK_ROWS
        parts = {
            "hidden_slopes": rows * stride,
            "weight_sums": classes * stride if of_weight else 0,
            "bias_sums": job["bias_sum_rows"] * classes,
            "encoder_sums": job["sequences"] * job["frames"] * stride,
            "predictor_sums": job["sequences"] * job["columns"] * stride,
        }
        job |= self._reals(parts)
        for name in ("encoder_sums", "predictor_sums"):
            clear(self.steps, job[name], self._bytes * parts[name])

    def prepare_weight(self) -> None:
        """Packs the chunk's rows of the weight, for the logits and, backwards, for the hidden values' slopes."""
        job = self.job
        layer = self._layer
        weight = Matrix(job["weight"] + FLOAT_BYTES[layer.dtype] * layer.units * job["first_class"], layer.units)
        self._products.pack(self._weight_by_class, weight.T, layer.dtype, layer.units, job["chunk_outputs"])
        if self._is_backward:
            self._products.pack(self._weight_by_unit, weight, layer.dtype, job["chunk_outputs"], layer.units)

    def make_hidden(self) -> None:
        """Makes the tile's hidden values, and packs them if the weight's gradient needs them."""
        job = self.job
        layer = self._layer
        self._launch(hidden.make_hidden, job["tile_rows"] // TASK_ROWS, job["tile_rows"] * layer.units)
        if self._of_weight:
            self._products.pack(self._packed_hidden, self._by_unit("hidden"), layer.real, job["tile_rows"], layer.units)

    def read_logits(self) -> None:
        """Makes the tile's logits, and keeps their picks and the softmax's sums."""
        self._over_logits(logits.read_logits)

    def begin_chunks_gradient(self) -> None:
        clear(self.steps, self.job["bias_sums"], self._bytes * self.job["bias_sum_rows"] * self.job["chunk_width"])

    def make_slopes(self) -> None:
        """Makes the tile's logits again, and turns them into their slopes."""
        self._over_logits(logits.make_slopes)

    def multiply_slopes(self) -> None:
        """Adds the tile's part to the weight's gradient and to the hidden values' slopes."""
        job = self.job
        units = self._layer.units
        slopes = Matrix(job["logits"], job["logits_stride"])
        rows = job["tile_rows"]
        outputs = job["chunk_outputs"]
        if self._of_weight:
            self._products.multiply(
                self._by_unit("weight_sums"),
                slopes.T,
                self._room,
                self._packed_hidden,
                rows=outputs,
                columns=units,
                depth=rows,
                adds=job["first_row"] > 0,
            )
        self._products.multiply(
            self._by_unit("hidden_slopes"),
            slopes,
            self._room,
            self._weight_by_unit,
            rows=rows,
            columns=units,
            depth=outputs,
            adds=job["first_class"] > 0,
        )

    def hand_back_hidden_slopes(self) -> None:
        """Adds the slopes of the tile's hidden values to the sums of the inputs that they came from."""
        job = self.job
        units = self._layer.units
        fields = {
            "sums_sequence_step": job["gradient_sequence_stride"] // units,
            "sums_frame_step": job["gradient_frame_stride"] // units,
        }
        self._launch(hidden.sum_hidden_slopes, ceil_div(units, 2 * LANES), job["tile_rows"] * units, fields)

    def finish_chunks_gradient(self) -> None:
        """Writes the chunk's rows of the gradients of the bias and the weight."""
        if not self._of_weight:
            return
        job = self.job
        layer = self._layer
        outputs = job["chunk_outputs"]
        self._launch(logits.finish_bias, ceil_div(outputs, TASK_ROWS), outputs * job["bias_sum_rows"])
        gradient = job["weight_gradient"] + FLOAT_BYTES[layer.dtype] * layer.units * job["first_class"]
        self._narrow(gradient, job["weight_sums"], outputs)

    def finish_inputs_gradients(self) -> None:
        job = self.job
        self._narrow(job["encoder_gradient"], job["encoder_sums"], job["sequences"] * job["frames"])
        if self._layer.is_joint:
            self._narrow(job["predictor_gradient"], job["predictor_sums"], job["sequences"] * job["columns"])

    def _reals(self, counts: Job) -> dict[str, Int]:
        """Takes scratch memory for so many reals under each name, and returns its addresses."""
        return self.steps.scratch({name: self._bytes * count for name, count in counts.items()})

    def _by_unit(self, name: str) -> Matrix:
        """Returns the job's matrix of that name, which has a column for each unit."""
        return Matrix(self.job[name], self.job["hidden_stride"])

    def _over_logits(self, kernel: Kernel) -> None:
        """Makes the tile's logits, without the bias, and launches a kernel on their rows."""
        job = self.job
        rows = job["tile_rows"]
        self._products.multiply(
            Matrix(job["logits"], job["logits_stride"]),
            self._by_unit("hidden"),
            self._room,
            self._weight_by_class,
            rows=rows,
            columns=job["chunk_outputs"],
            depth=self._layer.units,
        )
        self._launch(kernel, rows // TASK_ROWS, rows * job["chunk_width"])

    def _narrow(self, target: Int, sums: Int, rows: Int) -> None:
        """Rounds so many rows of sums into a gradient of the inputs' dtype."""
        fields = {"source": sums, "source_stride": self.job["hidden_stride"], "target": target}
        fields |= {"rows": rows, "columns": self._layer.units}
        self._launch(hidden.narrow_rows, ceil_div(rows, TASK_ROWS), rows * self._layer.units // 2, fields)

    def _launch(self, kernel: Kernel, tasks: Int, nanoseconds: Int, fields: Job | None = None) -> None:
        workers = workers_for(self.steps, tasks, nanoseconds)
        kernel.launch(self.steps, self._layer.dtype, tasks, workers, {**self.job, **(fields or {})})
