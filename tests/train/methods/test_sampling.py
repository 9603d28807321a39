import torch

from fgvc_train.methods.sampling import centred_grid, sample


def test_the_grid_holds_cell_centres_with_x_first():
    expected = [[[-0.25, -0.25], [0.25, -0.25]], [[-0.25, 0.25], [0.25, 0.25]]]
    assert centred_grid(2).tolist() == expected


def test_sampling_at_the_pixels_centres_returns_the_image():
    images = torch.arange(2 * 3 * 6 * 6.0).reshape(2, 3, 6, 6)
    torch.testing.assert_close(sample(images, 0.5 + centred_grid(6).expand(2, -1, -1, -1)), images)


def test_values_are_interpolated_and_the_edge_repeats():
    image = torch.tensor([[[[1.0, 3.0], [5.0, 7.0]]]])
    points = torch.tensor([[[[0.5, 0.25], [0.25, 0.5], [-2, 0.25], [3, 3]]]])
    assert sample(image, points).flatten().tolist() == [2, 3, 1, 7]


def test_sampling_is_in_fp32_whatever_it_is_given():
    image, points = torch.tensor([[[[0, 1]]]]).bfloat16(), torch.full((1, 1, 1, 2), 0.5005)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(sample(image, points).flatten(), torch.tensor([0.501]))
