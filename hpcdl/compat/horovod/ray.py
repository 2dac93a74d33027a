from ._missing import out_of_scope

raise out_of_scope(__name__, "Ray")
