from PIL import Image, ImageDraw


def draw_three(size=(900, 600), background="white", foreground="black", mode="RGB"):
    image = Image.new(mode, size, background)
    for box, start, end in (((380, 150, 520, 290), 200, 90), ((370, 285, 530, 445), 270, 160)):
        ImageDraw.Draw(image).arc(box, start, end, foreground, 6)
    return image
