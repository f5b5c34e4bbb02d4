"""Writes a layer's forward pass on a GPU into a plan."""

from ctckit.rnn.cuda import costs
from ctckit.rnn.cuda.passes import STEP_THREADS, Pass
from ctckit.rnn.layer import DIRECTION_PREFIXES, SAVED_GATES
from ctckit.runtime.arrays import Matrix
from ctckit.runtime.cuda.program import WARP, Launch
from ctckit.runtime.sizes import Int, carve, ceil_div, where


class Forward(Pass):
    """The forward pass: the input's products for all steps at once, and then the recurrence."""

    def write(self, saves: bool) -> None:
        """Writes the pass. If it `saves`, it keeps what the backward pass needs."""
        job, layer = self.job, self.layer
        if saves:
            job |= carve(job["saved"], self.saved)
        if self.tier.one_step:
            self._launch_on_few_rows("one_step")
            return
        if not saves:
            job |= self.steps.scratch({name: size for name, size in self.saved.items() if name != "cells"})
        if layer.takes_gates:
            self.copy_x_masked(job["gates"])
        are_few = self.rows < self.tier.least_cublas_rows
        if self.tier.least_cublas_rows:
            with self.steps.when(are_few):
                self._launch_on_few_rows("input_product")
        with self.steps.when(1 - are_few), self.steps.temporarily():
            self._multiply_input()
        self.recur()

    def _launch_on_few_rows(self, kernel: str) -> None:
        """Launches a kernel of one_step.cu."""
        warps = self.layer.directions * self.layer.units * ceil_div(self.rows, costs.ROWS_OF_A_WARP)
        launch = Launch(kernel, ceil_div(warps * WARP, STEP_THREADS), STEP_THREADS)
        self.launch("one_step", launch, inputs=self.layer.inputs)

    def _multiply_input(self) -> None:
        """Has cuBLAS write W_ih x to the gates."""
        layer = self.layer
        x = Matrix(self.job["x"], layer.inputs)
        weights = self.weights("input_weights")
        # One product serves both directions, unless their rows have room to spare between them.
        batch = 1 if layer.cell.gates == SAVED_GATES else layer.directions
        sizes = self.rows, layer.directions * layer.gates // batch, layer.inputs
        gates = self.by_step(self.job["gates"], SAVED_GATES * layer.units)
        if batch == 1:
            self.multiply_by_width(gates, x, weights.T, sizes)
        else:
            self.multiply(gates, x, weights.T, sizes, batch=batch)

    def stepwise(self, count: Int) -> None:
        job = self.job
        units = self.layer.units
        hidden = self.layer.hidden
        sequences = self.job["sequences"]
        weights = self._transposed_weights("hidden_weights")
        projection = self._transposed_weights("projection")
        product = self.by_state(self.scratch(self.layer.cell.gates * self.states * self.real), self.layer.gates)
        fields = {"carried": self.scratch(self.states * self.real), "projection": self.layer.projection}
        if self.layer.projection:
            # The kernel then takes the cells' own output for its h, and passes the projected one along.
            fields |= {"given_projected": job["initial_hidden"], "initial_hidden": 0}
            fields |= {"projected": job["final_hidden"], "final_hidden": self.scratch(self.states * self.size)}
            fields |= {"projected_steps": job["output"], "output": job["unprojected"]}
        with self.steps.repeat(count) as step:
            h = self.by_state(where(step > 0, job["final_hidden"], job["initial_hidden"]), hidden)
            is_a_step = step < job["steps"]  # a last launch may only pass the states on
            multiplies = (h.address > 0) * is_a_step
            with self.steps.when(multiplies):
                self.multiply_each(product, h, weights, (sequences, self.layer.gates, hidden), wide=True)
            self.launch_step("step_forward", step=step, product=product.address * multiplies, **fields)
            if self.layer.projection:
                projected = self.by_state(job["final_hidden"], hidden)
                unprojected = self.by_state(fields["final_hidden"], units)
                self.multiply_each(projected, unprojected, projection, (sequences * is_a_step, hidden, units))

    def _transposed_weights(self, kind: str) -> Matrix:
        """Returns each direction's weights transposed: as a view, or as a copy if the tier asks for one."""
        rows, columns = self.layer.parameters()[kind]
        if not self.tier.transposes_weights or rows * columns == 0:
            return self.weights(kind).T
        address = self.scratch(self.layer.directions * rows * columns * self.size)
        copy = Matrix(address, rows, batch_stride=rows * columns)
        for direction, prefix in enumerate(DIRECTION_PREFIXES[: self.layer.directions]):
            source = Matrix(self.job[prefix + kind], columns)
            self.products.transpose(copy.in_batch(direction, self.layer.dtype), source, rows, columns)
        return copy
