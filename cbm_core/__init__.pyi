from .errors import CbmError as CbmError
from .errors import Diverged as Diverged
from .errors import UserError as UserError
from .saved.model import load_model as load_model
