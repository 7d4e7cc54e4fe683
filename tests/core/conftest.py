from fast.forms import either_form as either_form
