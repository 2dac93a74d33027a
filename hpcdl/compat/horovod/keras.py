from ._missing import no_front_end

raise no_front_end(__name__, "Keras")
