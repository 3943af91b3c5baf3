from .loading.loader import Loader as Loader
