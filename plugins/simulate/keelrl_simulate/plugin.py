from keelrl import hookimpl


@hookimpl
def keelrl_devices() -> dict[str, str]:
    return {"simulated": "keelrl_simulate.gpu.accelerator:SimulatedGpu"}
