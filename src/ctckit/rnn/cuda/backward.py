"""Writes a layer's backward pass on a GPU into a plan."""

from ctckit.rnn.cuda import costs
from ctckit.rnn.cuda.passes import TOTALS_THREADS, Pass
from ctckit.rnn.layer import DIRECTION_PREFIXES, Wanted
from ctckit.runtime.arrays import Matrix
from ctckit.runtime.cuda.program import WARP, Launch
from ctckit.runtime.sizes import Int, Job, carve, ceil_div, round_up, where

_ROW_THREADS = 8  # as in totals.cu


class Backward(Pass):
    """The backward pass: the recurrence gives each step's dz, and products over all steps give the gradients."""

    def write(self, wanted: Wanted) -> None:
        """Writes the pass, for the gradients that are wanted."""
        job = self.job
        layer = self.layer
        gates = self.layer.directions * self.layer.gates
        job |= carve(job["saved"], self.saved)
        job["sums"] = self.scratch(layer.cell.summed_rows * self.states * self.real)
        job["dz"] = job["dx"] if wanted.x and layer.takes_gates else self.scratch(self.rows * (gates * self.size))
        job["hidden_dz"] = self.scratch(self.rows * (gates * self.size)) if layer.cell.two_dz else job["dz"]
        job["step_dz"] = self.scratch(job["sequences"] * (gates * self.size))
        if layer.projection and wanted.parameters:
            job["projected_steps"] = self.scratch(self.rows * (layer.directions * layer.projection * self.size))
        self.recur()
        if wanted.parameters:
            with self.steps.temporarily():
                self._weight_gradients(wanted.x)
        if wanted.x:
            dx = Matrix(job["dx"], layer.inputs)
            dz = Matrix(job["dz"], gates)
            self.multiply_by_width(dx, dz, self.weights("input_weights"), (self.rows, layer.inputs, gates))

    def stepwise(self, count: Int) -> None:
        job = self.job
        units = self.layer.units
        hidden = self.layer.hidden
        sequences = self.job["sequences"]
        weights = self.weights("hidden_weights")
        projection = self.weights("projection")
        fields = self.steps.scratch(dict.fromkeys(("product", "carried"), self.states * self.real))
        dz = self.by_state(job["step_dz"], self.layer.gates)
        dh = self.by_state(fields["product"], units)
        d_initial = self.by_state(job["d_initial_hidden"], hidden)
        sizes = (sequences, hidden, self.layer.gates)
        if self.layer.projection:
            spare = self.scratch(sequences * (self.layer.directions * hidden * self.size))
            d_projected = self.by_state(where(d_initial.address > 0, d_initial.address, spare), hidden)
            fields |= {"projection": hidden, "projected": d_projected.address, "d_initial_hidden": 0}
            fields |= {"given_projected": job["d_final_hidden"], "d_final_hidden": 0}
            fields |= {"d_projected_output": job["d_output"], "d_output": 0}
        with self.steps.repeat(count) as turn:
            self.launch_step("step_backward", turn=turn, step=count - 1 - turn, **fields)
            with self.steps.when(count - 1 - turn):
                if self.layer.projection:
                    self.multiply_each(d_projected, dz, weights, sizes, add=1)
                    self.multiply_each(dh, d_projected, projection, (sequences, units, hidden), wide=True)
                else:
                    self.multiply_each(dh, dz, weights, sizes, add=1, wide=True)
        with self.steps.when(d_initial.address):
            self.multiply_each(d_initial, dz, weights, sizes, add=1)

    def _sum_over_rows(
        self, address: Int, dz: Matrix, x: Matrix, gates: int, width: int, rows: Int, add: Int = 0
    ) -> None:
        """Computes a weight's gradient, `dz.T @ x`."""
        result = Matrix(address, width)
        least = self.tier.transposes_rows and costs.rows_worth_transposing(gates, width)
        if least:
            many = rows > least - 1
            stride = round_up(rows, WARP)
            with self.steps.when(many), self.steps.temporarily():
                copy = Matrix(self.scratch(many * stride * (width * self.size)), stride)
                self.products.transpose(copy, x, rows, width)
                self.multiply(result, dz.T, copy.T, (gates, width, rows), add=add)
            rows = where(many, 0, rows)
        self.multiply_by_width(result, dz.T, x, (gates, width, rows), add=add)

    def _carried_states(self) -> Job:
        """Returns copies of the output and the initial h, with zeros where a reset keeps them from the next step."""
        job = self.job
        row_bytes = self.layer.directions * self.layer.hidden * self.size
        copies = self.steps.scratch({"output": self.rows * row_bytes, "initial_hidden": job["sequences"] * row_bytes})
        rows = (self.rows + job["sequences"]) * self.layer.directions
        fields = {"carried_output": copies["output"], "carried_initial": copies["initial_hidden"]}
        self.launch_totals("carry_states", threads=rows * _ROW_THREADS, projection=self.layer.projection, **fields)
        return copies

    def _weight_gradients(self, has_dx: bool) -> None:
        """Computes the gradients of all the parameters."""
        job = self.job
        layer = self.layer
        is_ragged = self.job["ragged"]
        inputs = layer.inputs
        hidden = layer.hidden
        gates = layer.gates
        from_state = job["initial_hidden"] > 0
        with self.steps.when(job["steps"] + from_state < 2):  # some of the sums below then have no terms
            self.gpu.clear(self.steps, job["d_input_weights"], job["d_vectors"] - job["d_input_weights"])
        if inputs:
            # cuBLAS reads the padding, where 0 times NaN would spoil the sum. dx is not written yet, so it has room.
            masked = job["dx"] if has_dx else self.scratch(is_ragged * self.rows * inputs * self.size)
            with self.steps.when(is_ragged):
                self.copy_x_masked(masked)
            dz = self.by_step(job["dz"], gates)
            x = Matrix(where(is_ragged, masked, job["x"]), inputs)
            self._sum_over_rows(job["d_input_weights"], dz, x, layer.directions * gates, inputs, self.rows)
        carried = self._carried_states() if layer.settings.has_resets else job
        with self.steps.when(job["steps"] * from_state):
            dz = self.by_state(job["step_dz"], gates).T
            initial = self.by_state(carried["initial_hidden"], hidden)
            result = Matrix(job["d_hidden_weights"], hidden, batch_stride=gates * hidden)
            self.multiply_each(result, dz, initial, (gates, hidden, job["sequences"]))
        for direction, prefix in enumerate(DIRECTION_PREFIXES[: layer.directions]):
            # A step starts from its neighbour's output. At the edge of the padding one of the two factors is 0.
            backwards = int(direction == 1 or layer.settings.reverse)
            dz = self.by_step(job["hidden_dz"], gates, direction, 1 - backwards)
            previous = self.by_step(carried["output"], hidden, direction, backwards)
            address = job[f"d_{prefix}hidden_weights"]
            rows = self.rows - job["sequences"]
            self._sum_over_rows(address, dz, previous, gates, hidden, rows, add=from_state)
        if layer.projection:
            result = Matrix(job["d_projection"], layer.units, batch_stride=hidden * layer.units)
            dh = self.by_step(job["projected_steps"], hidden)
            unprojected = self.by_step(job["unprojected"], layer.units)
            self.multiply_each(result, dh.T, unprojected, (hidden, layer.units, self.rows))
        blocks = ceil_div(layer.directions * layer.cell.summed_rows * layer.units, WARP)
        self.launch("totals", Launch("add_up", blocks, TOTALS_THREADS, 8 * TOTALS_THREADS))
