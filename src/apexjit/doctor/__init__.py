"""Why a torch CUDA extension fails to build or load: facts in, findings out.

`live` reads an environment, `logs` a text and `binary` a compiled module. Each fills in
`facts.Facts` and returns a `report.Report`, worded from the catalogue in `causes`.

Nothing here imports torch, writes to the environment or uses the network.
"""
