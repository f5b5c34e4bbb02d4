from .recognizer import Recognizer as Recognizer
