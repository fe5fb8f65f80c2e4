"""The entry point of `python -m fedmia`."""

from fedmia.cli import app

if __name__ == "__main__":
    app(prog_name="fedmia")
