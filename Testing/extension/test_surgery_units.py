"""The fusion panel's prediction, given lung function in a wrong unit."""


def test_a_refused_value_replaces_the_prediction_until_it_is_corrected(open_panel, fused):
    panel = open_panel("LungFusion")
    panel.choices.widgets["removeLeftLung"].click()
    for percent, expected in ((62, "ppoFEV1"), (0.62, "write 62% as 62"), (62, "ppoFEV1")):
        panel.choices.widgets["FEV1Percent"].value = percent
        panel.surgery.update(fused.table)
        assert expected in panel.surgery.label.text
        assert (panel.surgery.table is None) == (percent == 0.62)
