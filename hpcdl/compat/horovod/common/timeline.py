from hpcdl.runtime.api.timeline import start_timeline, stop_timeline

__all__ = ["start_timeline", "stop_timeline"]
