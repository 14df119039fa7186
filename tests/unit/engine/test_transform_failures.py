"""How a transform's error is put in a reject's reason."""

from streamfit.sources.transforms.failures import one_line


def test_an_error_that_pyspark_has_no_class_for_is_told_by_its_own_message():
    text = (
        "An error occurred while calling o152.save.\n"
        ": org.apache.spark.SparkException: [FAILED_EXECUTE_UDF] Unseen label: z.\n"
        "\tat org.apache.spark.Task.run(Task.scala:1)\n"
    )

    assert one_line(Exception(text)) == "[FAILED_EXECUTE_UDF] Unseen label: z."
