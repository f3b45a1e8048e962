dog: A dog?
colour: {question: Colour, options: {red: Like blood, blue: Like the sky}}
size: {question: Size, levels: [small, large]}
